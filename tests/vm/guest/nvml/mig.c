/* MIG mode, GPU instances and compute instances. */
#include "session.h"

#define MEMORY_SLICES 8
/* Added to a compute profile's index to give its id, so that one cannot pass for the other. */
#define COMPUTE_ID_BASE 100

/* Its placements are the first `places` multiples of its size. */
struct profile {
	unsigned int index, id, slices, max, size, places;
};

static const struct profile profiles[] = {
	{ NVML_GPU_INSTANCE_PROFILE_1_SLICE, 19, 1, 7, 1, 7 },
	{ NVML_GPU_INSTANCE_PROFILE_2_SLICE, 14, 2, 3, 2, 3 },
	{ NVML_GPU_INSTANCE_PROFILE_3_SLICE, 9, 3, 2, 4, 2 },
	{ NVML_GPU_INSTANCE_PROFILE_4_SLICE, 5, 4, 1, 4, 1 },
	{ NVML_GPU_INSTANCE_PROFILE_7_SLICE, 0, 7, 1, 8, 1 },
	{ NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1, 20, 1, 1, 1, 7 },
	{ NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2, 15, 1, 4, 2, 4 },
};
#define EACH_PROFILE(name) \
	for (const struct profile *name = profiles; name < profiles + sizeof(profiles) / sizeof(*profiles); name++)

static const unsigned int compute_slices[NVML_COMPUTE_INSTANCE_PROFILE_COUNT] = {
	[NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE] = 1, [NVML_COMPUTE_INSTANCE_PROFILE_2_SLICE] = 2,
	[NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE] = 3, [NVML_COMPUTE_INSTANCE_PROFILE_4_SLICE] = 4,
	[NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE] = 7,
};

/* Declares `gpu` and `instance`, for the handle of a GPU instance or of a compute instance in it. */
#define LOAD_INSTANCE(handle, kind) \
	LOAD(handle, kind); \
	struct card_instance *instance = &gpu.settings.instances[unpack(handle).instance]; \
	REFUSE_UNLESS(instance->exists, INVALID_ARGUMENT)

static const struct profile *profile_by_id(unsigned int id)
{
	EACH_PROFILE(profile)
		if (profile->id == id)
			return profile;
	return NULL;
}

/* 0 if the instance has no such compute profile. */
static unsigned int slices_of(const struct card_instance *instance, unsigned int compute_id)
{
	unsigned int index = compute_id - COMPUTE_ID_BASE, all = profile_by_id(instance->profile)->slices;
	unsigned int slices = index < NVML_COMPUTE_INSTANCE_PROFILE_COUNT ? compute_slices[index] : 0;

	return slices == all || 2 * slices <= all + 1 ? slices : 0;
}

static bool is_compute_start(const struct card_instance *instance, unsigned int start, unsigned int slices)
{
	return start % (slices == 3 ? 4 : slices) == 0 && start + slices <= profile_by_id(instance->profile)->slices;
}

static bool overlap(unsigned int start, unsigned int size, unsigned int other_start, unsigned int other_size)
{
	return start < other_start + other_size && other_start < start + size;
}

static bool is_in_use(const struct card_state *gpu, unsigned int id)
{
	for (int vf = 0; vf < CARD_VFS; vf++)
		if (gpu->vgpus[vf].started && gpu->vgpus[vf].instance == id)
			return true;
	return gpu->cuda_pid && gpu->cuda_instance == id;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned int *current, unsigned int *pending)
{
	LOAD(device, DEVICE);
	DEMAND(current && pending && current != pending, INVALID_ARGUMENT);
	*current = *pending = gpu.settings.mig_mode ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
	return DONE;
}

/* Ampere resets the GPU for this, which VFs or any other client prevent. */
nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned int mode, nvmlReturn_t *activation)
{
	LOAD(device, DEVICE);
	DEMAND(activation && mode <= NVML_DEVICE_MIG_ENABLE, INVALID_ARGUMENT);
	bool is_prevented = gpu.vfs || gpu.clients > 1;

	for (int id = 0; id < CARD_INSTANCES; id++)
		is_prevented |= gpu.settings.instances[id].exists;
	*activation = mode != gpu.settings.mig_mode && is_prevented ? NVML_ERROR_IN_USE : NVML_SUCCESS;
	if (mode != gpu.settings.mig_mode && !is_prevented)
		gpu.settings = (struct card_settings){ .mig_mode = mode };
	TRY(store(&gpu));
	return DONE;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned int index,
						 nvmlGpuInstanceProfileInfo_t *info)
{
	LOAD(device, DEVICE);
	DEMAND(index < NVML_GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.settings.mig_mode || gpu.branch >= 580, NOT_SUPPORTED);
	EACH_PROFILE(profile) {
		if (profile->index != index)
			continue;
		*info = (nvmlGpuInstanceProfileInfo_t){
			.id = profile->id,
			.sliceCount = profile->slices,
			.instanceCount = profile->max,
			.multiprocessorCount = 14 * profile->slices,
			.memorySizeMB = 10176 * profile->size - 256,
		};
		return DONE;
	}
	return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned int profile_id,
							   nvmlGpuInstancePlacement_t *spans, unsigned int *count)
{
	const struct profile *profile = profile_by_id(profile_id);

	LOAD(device, DEVICE);
	DEMAND(profile, INVALID_ARGUMENT);
	for (*count = 0; *count < profile->places; ++*count)
		if (spans)
			spans[*count] = (nvmlGpuInstancePlacement_t){ *count * profile->size, profile->size };
	return DONE;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned int profile_id, nvmlGpuInstance_t *handles,
				       unsigned int *count)
{
	LOAD(device, DEVICE);
	DEMAND(handles && profile_by_id(profile_id), INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.settings.mig_mode, NOT_SUPPORTED);
	REFUSE_UNLESS(!geteuid(), NO_PERMISSION);
	*count = 0;
	for (int id = 0; id < CARD_INSTANCES; id++)
		if (gpu.settings.instances[id].exists && gpu.settings.instances[id].profile == profile_id)
			handles[(*count)++] = pack(GPU_INSTANCE, gpu.bus, id, 0);
	return DONE;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned int id, nvmlGpuInstance_t *handle)
{
	LOAD(device, DEVICE);
	DEMAND(id < CARD_INSTANCES, INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.settings.instances[id].exists, NOT_FOUND);
	*handle = pack(GPU_INSTANCE, gpu.bus, id, 0);
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info)
{
	LOAD_INSTANCE(handle, GPU_INSTANCE);
	*info = (nvmlGpuInstanceInfo_t){
		.device = pack(DEVICE, gpu.bus, 0, 0),
		.id = unpack(handle).instance,
		.profileId = instance->profile,
		.placement = { .start = instance->start, .size = instance->size },
	};
	return DONE;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned int profile_id,
						      const nvmlGpuInstancePlacement_t *span,
						      nvmlGpuInstance_t *handle)
{
	const struct profile *profile = profile_by_id(profile_id);
	unsigned int siblings = 0, id;

	LOAD(device, DEVICE);
	DEMAND(handle && profile && span->size == profile->size, INVALID_ARGUMENT);
	DEMAND(span->start % span->size == 0 && span->start / span->size < profile->places, INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.settings.mig_mode, NOT_SUPPORTED);
	for (id = 0; id < CARD_INSTANCES; id++) {
		const struct card_instance *other = &gpu.settings.instances[id];

		REFUSE_UNLESS(!other->exists || !overlap(span->start, span->size, other->start, other->size),
			      INSUFFICIENT_RESOURCES);
		siblings += other->exists && other->profile == profile_id;
	}
	REFUSE_UNLESS(siblings < profile->max, INSUFFICIENT_RESOURCES);
	id = (MEMORY_SLICES + span->start) / span->size - 1;
	gpu.settings.instances[id] = (struct card_instance){ true, profile_id, span->start, span->size };
	TRY(store(&gpu));
	*handle = pack(GPU_INSTANCE, gpu.bus, id, 0);
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle)
{
	LOAD_INSTANCE(handle, GPU_INSTANCE);
	for (int start = 0; start < CARD_COMPUTE_SLICES; start++)
		REFUSE_UNLESS(!instance->compute[start], IN_USE);
	REFUSE_UNLESS(!is_in_use(&gpu, unpack(handle).instance), IN_USE);
	/* The driver may well allow it, and leave the vGPU with nothing under it. */
	for (int vf = 0; vf < CARD_VFS; vf++)
		DEMAND(!gpu.vgpus[vf].type || gpu.vgpus[vf].instance != unpack(handle).instance, IN_USE);
	*instance = (struct card_instance){ 0 };
	TRY(store(&gpu));
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned int index,
							  unsigned int engines,
							  nvmlComputeInstanceProfileInfo_t *info)
{
	LOAD_INSTANCE(handle, GPU_INSTANCE);
	DEMAND(index < NVML_COMPUTE_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
	DEMAND(engines == NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, INVALID_ARGUMENT);
	unsigned int slices = slices_of(instance, COMPUTE_ID_BASE + index);

	REFUSE_UNLESS(slices, NOT_SUPPORTED);
	*info = (nvmlComputeInstanceProfileInfo_t){
		.id = COMPUTE_ID_BASE + index, .sliceCount = slices, .multiprocessorCount = 14 * slices
	};
	for (int start = 0; start < CARD_COMPUTE_SLICES; start++)
		info->instanceCount += is_compute_start(instance, start, slices);
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstancePossiblePlacements(nvmlGpuInstance_t handle, unsigned int profile_id,
								 nvmlComputeInstancePlacement_t *spans,
								 unsigned int *count)
{
	LOAD_INSTANCE(handle, GPU_INSTANCE);
	unsigned int slices = slices_of(instance, profile_id);

	DEMAND(slices, INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.branch >= 580, NOT_SUPPORTED);
	*count = 0;
	for (int start = 0; start < CARD_COMPUTE_SLICES; start++) {
		if (!is_compute_start(instance, start, slices))
			continue;
		if (spans)
			spans[*count] = (nvmlComputeInstancePlacement_t){ start, slices };
		++*count;
	}
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned int profile_id,
						nvmlComputeInstance_t *handles, unsigned int *count)
{
	LOAD_INSTANCE(handle, GPU_INSTANCE);
	DEMAND(handles && slices_of(instance, profile_id), INVALID_ARGUMENT);
	*count = 0;
	for (int start = 0; start < CARD_COMPUTE_SLICES; start++)
		if (instance->compute[start] == profile_id)
			handles[(*count)++] = pack(COMPUTE_INSTANCE, gpu.bus, unpack(handle).instance, start);
	return DONE;
}

/* A compute instance's id is the slice that it starts at. */
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t parent, unsigned int id,
						   nvmlComputeInstance_t *handle)
{
	LOAD_INSTANCE(parent, GPU_INSTANCE);
	DEMAND(id < CARD_COMPUTE_SLICES && instance->compute[id], NOT_FOUND);
	*handle = pack(COMPUTE_INSTANCE, gpu.bus, unpack(parent).instance, id);
	return DONE;
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t handle, nvmlComputeInstanceInfo_t *info)
{
	LOAD_INSTANCE(handle, COMPUTE_INSTANCE);
	unsigned int start = unpack(handle).compute;

	*info = (nvmlComputeInstanceInfo_t){
		.device = pack(DEVICE, gpu.bus, 0, 0),
		.gpuInstance = pack(GPU_INSTANCE, gpu.bus, unpack(handle).instance, 0),
		.id = start,
		.profileId = instance->compute[start],
		.placement = { .start = start, .size = slices_of(instance, instance->compute[start]) },
	};
	return DONE;
}

/* With no span, at the first place that is free. */
static nvmlReturn_t create_compute(nvmlGpuInstance_t parent, unsigned int profile_id,
				   const nvmlComputeInstancePlacement_t *span, nvmlComputeInstance_t *handle)
{
	LOAD_INSTANCE(parent, GPU_INSTANCE);
	unsigned int slices = slices_of(instance, profile_id);

	DEMAND(handle && slices, INVALID_ARGUMENT);
	DEMAND(!span || (span->size == slices && is_compute_start(instance, span->start, slices)), INVALID_ARGUMENT);
	for (unsigned int start = 0; start < CARD_COMPUTE_SLICES; start++) {
		bool fits = is_compute_start(instance, start, slices) && (!span || span->start == start);

		for (int other = 0; other < CARD_COMPUTE_SLICES; other++)
			fits &= !instance->compute[other] ||
				!overlap(start, slices, other, slices_of(instance, instance->compute[other]));
		if (fits) {
			instance->compute[start] = profile_id;
			*handle = pack(COMPUTE_INSTANCE, gpu.bus, unpack(parent).instance, start);
			return store(&gpu);
		}
	}
	return NVML_ERROR_INSUFFICIENT_RESOURCES;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t parent, unsigned int profile_id,
						  nvmlComputeInstance_t *handle)
{
	TRY(create_compute(parent, profile_id, NULL, handle));
	return DONE;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstanceWithPlacement(nvmlGpuInstance_t parent, unsigned int profile_id,
							       const nvmlComputeInstancePlacement_t *span,
							       nvmlComputeInstance_t *handle)
{
	DEMAND(span, INVALID_ARGUMENT);
	TRY(create_compute(parent, profile_id, span, handle));
	return DONE;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle)
{
	LOAD_INSTANCE(handle, COMPUTE_INSTANCE);
	DEMAND(instance->compute[unpack(handle).compute], INVALID_ARGUMENT);
	REFUSE_UNLESS(!is_in_use(&gpu, unpack(handle).instance), IN_USE);
	instance->compute[unpack(handle).compute] = 0;
	TRY(store(&gpu));
	return DONE;
}
