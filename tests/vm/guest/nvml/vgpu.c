/* The GPU, its vGPU types and vGPUs, mixed-size mode and the scheduler. */
#include <stdio.h>

#include "session.h"

#define MIN_TIME_SLICE 1000000
#define MAX_TIME_SLICE 30000000
#define GIGABYTE (1ull << 30)

/* Fills all that the caller says it has, and leaves no second NUL to find. */
static void put_text(char *buffer, unsigned int size, const char *text)
{
	memset(buffer, '#', size);
	strcpy(buffer, text);
}

static bool has_vgpus(const struct card_state *gpu)
{
	for (int vf = 0; vf < CARD_VFS; vf++)
		if (gpu->vgpus[vf].type)
			return true;
	return false;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned int size)
{
	LOAD(device, DEVICE);
	DEMAND(name && size >= NVML_DEVICE_NAME_V2_BUFFER_SIZE, INSUFFICIENT_SIZE);
	put_text(name, size, CARD_NAME);
	return DONE;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int size)
{
	char text[48];

	LOAD(device, DEVICE);
	DEMAND(uuid && size >= NVML_DEVICE_UUID_V2_BUFFER_SIZE, INSUFFICIENT_SIZE);
	snprintf(text, sizeof(text), "GPU-a100a100-0000-4000-8000-%012x", gpu.bus);
	put_text(uuid, size, text);
	return DONE;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
	LOAD(device, DEVICE);
	if (memory->version != nvmlMemory_v2)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	memory->total = 80 * GIGABYTE;
	memory->reserved = GIGABYTE;
	memory->free = 79 * GIGABYTE;
	memory->used = 0;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	LOAD(device, DEVICE);
	*memory = (nvmlMemory_t){ .total = 80 * GIGABYTE, .free = 79 * GIGABYTE, .used = GIGABYTE };
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t device, nvmlGpuVirtualizationMode_t *mode)
{
	LOAD(device, DEVICE);
	*mode = gpu.vgpu_host ? NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU : NVML_GPU_VIRTUALIZATION_MODE_NONE;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetHostVgpuMode(nvmlDevice_t device, nvmlHostVgpuMode_t *mode)
{
	LOAD(device, DEVICE);
	*mode = NVML_HOST_VGPU_MODE_SRIOV;
	return DONE;
}

/* No A100 shares a MIG instance. This one claims to, by one vGPU, so that it is asked how many. */
nvmlReturn_t nvmlDeviceGetVgpuCapabilities(nvmlDevice_t device, nvmlDeviceVgpuCapability_t capability,
					   unsigned int *has)
{
	LOAD(device, DEVICE);
	DEMAND(capability < NVML_DEVICE_VGPU_CAP_COUNT, INVALID_ARGUMENT);
	REFUSE_UNLESS(gpu.branch >= 580 || capability <= NVML_DEVICE_VGPU_CAP_WARM_UPDATE, INVALID_ARGUMENT);
	*has = capability == NVML_DEVICE_VGPU_CAP_HETEROGENEOUS_TIMESLICE_PROFILES ||
	       capability == NVML_DEVICE_VGPU_CAP_HETEROGENEOUS_TIMESLICE_SIZES ||
	       capability == NVML_DEVICE_VGPU_CAP_MIG_TIMESLICING_SUPPORTED ||
	       capability == NVML_DEVICE_VGPU_CAP_MIG_TIMESLICING_ENABLED;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetSupportedVgpus(nvmlDevice_t device, unsigned int *count, nvmlVgpuTypeId_t *ids)
{
	LOAD(device, DEVICE);
	DEMAND(ids && *count >= CARD_TYPES, INSUFFICIENT_SIZE);
	memset(ids, 0xee, *count * sizeof(*ids));
	for (*count = 0; *count < card_type_count(gpu.total_vfs); ++*count)
		ids[*count] = card_types[*count].id;
	return DONE;
}

nvmlReturn_t nvmlVgpuTypeGetName(nvmlVgpuTypeId_t id, char *name, unsigned int *size)
{
	DEMAND(card_type(id), INVALID_ARGUMENT);
	DEMAND(name && *size >= NVML_DEVICE_NAME_BUFFER_SIZE, INSUFFICIENT_SIZE);
	put_text(name, *size, card_type(id)->name);
	*size = strlen(name) + 1;
	return DONE;
}

nvmlReturn_t nvmlVgpuTypeGetFramebufferSize(nvmlVgpuTypeId_t id, unsigned long long *bytes)
{
	DEMAND(card_type(id), INVALID_ARGUMENT);
	*bytes = card_type(id)->gigabytes * GIGABYTE;
	return DONE;
}

nvmlReturn_t nvmlVgpuTypeGetMaxInstances(nvmlDevice_t device, nvmlVgpuTypeId_t id, unsigned int *max)
{
	LOAD(device, DEVICE);
	DEMAND(card_type(id), INVALID_ARGUMENT);
	*max = card_type(id)->max;
	return DONE;
}

nvmlReturn_t nvmlVgpuTypeGetGpuInstanceProfileId(nvmlVgpuTypeId_t id, unsigned int *profile)
{
	DEMAND(card_type(id), INVALID_ARGUMENT);
	*profile = card_type(id)->profile == NONE ? INVALID_GPU_INSTANCE_PROFILE_ID : card_type(id)->profile;
	return DONE;
}

nvmlReturn_t nvmlVgpuTypeGetMaxInstancesPerGpuInstance(nvmlVgpuTypeMaxInstance_t *query)
{
	DEMAND(query->version == nvmlVgpuTypeMaxInstance_v1, ARGUMENT_VERSION_MISMATCH);
	DEMAND(card_type(query->vgpuTypeId), INVALID_ARGUMENT);
	REFUSE_UNLESS(card_type(query->vgpuTypeId)->profile != NONE, NOT_SUPPORTED);
	query->maxInstancePerGI = 1;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVgpuTypeSupportedPlacements(nvmlDevice_t device, nvmlVgpuTypeId_t id,
						      nvmlVgpuPlacementList_t *list)
{
	const struct card_type *type = card_type(id);

	LOAD(device, DEVICE);
	DEMAND(type, INVALID_ARGUMENT);
	if (list->version != nvmlVgpuPlacementList_v1) {
		DEMAND(list->version == nvmlVgpuPlacementList_v2, ARGUMENT_VERSION_MISMATCH);
		REFUSE_UNLESS(gpu.branch >= 580, ARGUMENT_VERSION_MISMATCH);
		DEMAND(list->mode == NVML_VGPU_PGPU_HETEROGENEOUS_MODE, INVALID_ARGUMENT);
	}
	REFUSE_UNLESS(type->profile == NONE, NOT_SUPPORTED);
	DEMAND(list->placementIds && list->count >= type->max, INSUFFICIENT_SIZE);
	memset(list->placementIds, 0xee, list->count * sizeof(*list->placementIds));
	memcpy(list->placementIds, type->slots, type->slot_count * sizeof(*type->slots));
	list->count = type->slot_count;
	list->placementSize = type->gigabytes;
	return DONE;
}

/* A vGPU's handle is its bus and its VF. */
nvmlReturn_t nvmlDeviceGetActiveVgpus(nvmlDevice_t device, unsigned int *count, nvmlVgpuInstance_t *vgpus)
{
	LOAD(device, DEVICE);
	DEMAND(vgpus && *count >= CARD_VFS, INSUFFICIENT_SIZE);
	memset(vgpus, 0xee, *count * sizeof(*vgpus));
	*count = 0;
	for (int vf = 0; vf < CARD_VFS; vf++)
		if (gpu.vgpus[vf].started)
			vgpus[(*count)++] = gpu.bus << 8 | vf;
	return DONE;
}

static nvmlReturn_t load_vgpu(nvmlVgpuInstance_t handle, struct card_vgpu *vgpu)
{
	struct card_state gpu;

	DEMAND(handle > 0xff && handle <= 0xffff && (handle & 0xff) < CARD_VFS, INVALID_ARGUMENT);
	TRY(load(handle >> 8, &gpu));
	*vgpu = gpu.vgpus[handle & 0xff];
	return vgpu->started ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlVgpuInstanceGetMdevUUID(nvmlVgpuInstance_t handle, char *uuid, unsigned int size)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	DEMAND(uuid && size >= NVML_DEVICE_UUID_BUFFER_SIZE, INSUFFICIENT_SIZE);
	REFUSE_UNLESS(vgpu.uuid[0], NOT_SUPPORTED);
	put_text(uuid, size, vgpu.uuid);
	return DONE;
}

nvmlReturn_t nvmlVgpuInstanceGetGpuInstanceId(nvmlVgpuInstance_t handle, unsigned int *id)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	*id = vgpu.instance == NONE ? INVALID_GPU_INSTANCE_ID : vgpu.instance;
	return DONE;
}

nvmlReturn_t nvmlVgpuInstanceGetPlacementId(nvmlVgpuInstance_t handle, nvmlVgpuPlacementId_t *placement)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	DEMAND(placement && placement->version == nvmlVgpuPlacementId_v1, ARGUMENT_VERSION_MISMATCH);
	placement->placementId = vgpu.slot;
	return DONE;
}

nvmlReturn_t nvmlVgpuInstanceGetVmID(nvmlVgpuInstance_t handle, char *id, unsigned int size, nvmlVgpuVmIdType_t *kind)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	DEMAND(id && kind && size >= NVML_DEVICE_UUID_BUFFER_SIZE, INSUFFICIENT_SIZE);
	put_text(id, size, "5b1c0000-0000-4000-8000-000000000001");
	*kind = NVML_VGPU_VM_ID_UUID;
	return DONE;
}

/* Each reading is a number of its own, so that one taken for another shows. */
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates)
{
	LOAD(device, DEVICE);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	*rates = (nvmlUtilization_t){ .gpu = 51, .memory = 52 };
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVgpuUtilization(nvmlDevice_t device, unsigned long long since, nvmlValueType_t *kind,
					  unsigned int *count, nvmlVgpuInstanceUtilizationSample_t *samples)
{
	LOAD(device, DEVICE);
	DEMAND(!since && kind && samples && *count >= CARD_VFS, INVALID_ARGUMENT);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	memset(samples, 0xee, *count * sizeof(*samples));
	*kind = NVML_VALUE_TYPE_UNSIGNED_INT;
	*count = 0;
	for (int vf = 0; vf < CARD_VFS; vf++) {
		nvmlVgpuInstanceUtilizationSample_t *sample = &samples[*count];

		if (!gpu.vgpus[vf].started)
			continue;
		sample->vgpuInstance = gpu.bus << 8 | vf;
		sample->smUtil.uiVal = 41;
		sample->memUtil.uiVal = 42;
		sample->encUtil.uiVal = 43;
		sample->decUtil.uiVal = 44;
		++*count;
	}
	REFUSE_UNLESS(*count, NOT_FOUND);
	return DONE;
}

nvmlReturn_t nvmlVgpuInstanceGetFbUsage(nvmlVgpuInstance_t handle, unsigned long long *bytes)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	*bytes = 5 * GIGABYTE;
	return DONE;
}

nvmlReturn_t nvmlVgpuInstanceGetLicenseInfo_v2(nvmlVgpuInstance_t handle, nvmlVgpuLicenseInfo_t *info)
{
	struct card_vgpu vgpu;

	TRY(load_vgpu(handle, &vgpu));
	memset(info, 0xee, sizeof(*info));
	info->isLicensed = 0;
	info->currentState = NVML_GRID_LICENSE_STATE_UNLICENSED_RESTRICTED;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVgpuHeterogeneousMode(nvmlDevice_t device, nvmlVgpuHeterogeneousMode_t *query)
{
	LOAD(device, DEVICE);
	DEMAND(query->version == nvmlVgpuHeterogeneousMode_v1, ARGUMENT_VERSION_MISMATCH);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	query->mode = gpu.settings.mixed_size ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
	return DONE;
}

nvmlReturn_t nvmlDeviceSetVgpuHeterogeneousMode(nvmlDevice_t device, const nvmlVgpuHeterogeneousMode_t *wanted)
{
	LOAD(device, DEVICE);
	DEMAND(wanted->version == nvmlVgpuHeterogeneousMode_v1, ARGUMENT_VERSION_MISMATCH);
	DEMAND(wanted->mode <= NVML_FEATURE_ENABLED, INVALID_ARGUMENT);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	REFUSE_UNLESS(!wanted->mode || gpu.settings.policy != NVML_VGPU_SCHEDULER_POLICY_FIXED_SHARE, NOT_SUPPORTED);
	REFUSE_UNLESS(!has_vgpus(&gpu), IN_USE);
	gpu.settings.mixed_size = wanted->mode;
	TRY(store(&gpu));
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVgpuSchedulerCapabilities(nvmlDevice_t device, nvmlVgpuSchedulerCapabilities_t *found)
{
	LOAD(device, DEVICE);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	*found = (nvmlVgpuSchedulerCapabilities_t){
		.supportedSchedulers = { NVML_VGPU_SCHEDULER_POLICY_BEST_EFFORT,
					 NVML_VGPU_SCHEDULER_POLICY_EQUAL_SHARE,
					 NVML_VGPU_SCHEDULER_POLICY_FIXED_SHARE },
		.minTimeslice = MIN_TIME_SLICE,
		.maxTimeslice = MAX_TIME_SLICE,
		.isArrModeSupported = 1,
		.minFrequencyForARR = 63,
		.maxFrequencyForARR = 960,
		.minAvgFactorForARR = 1,
		.maxAvgFactorForARR = 60,
	};
	return DONE;
}

nvmlReturn_t nvmlDeviceGetVgpuSchedulerState(nvmlDevice_t device, nvmlVgpuSchedulerGetState_t *state)
{
	LOAD(device, DEVICE);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	state->schedulerPolicy = gpu.settings.policy ?: NVML_VGPU_SCHEDULER_POLICY_BEST_EFFORT;
	if (gpu.settings.time_slice_ns) {
		state->arrMode = NVML_VGPU_SCHEDULER_ARR_DISABLE;
		state->schedulerParams.vgpuSchedData.timeslice = gpu.settings.time_slice_ns;
	} else {
		state->arrMode = NVML_VGPU_SCHEDULER_ARR_ENABLE;
		state->schedulerParams.vgpuSchedDataWithARR.avgFactor = 33;
		state->schedulerParams.vgpuSchedDataWithARR.timeslice = 2 * MIN_TIME_SLICE;
	}
	return DONE;
}

nvmlReturn_t nvmlDeviceSetVgpuSchedulerState(nvmlDevice_t device, nvmlVgpuSchedulerSetState_t *state)
{
	unsigned int policy = state->schedulerPolicy, nanos = state->schedulerParams.vgpuSchedData.timeslice;

	LOAD(device, DEVICE);
	DEMAND(policy >= NVML_VGPU_SCHEDULER_POLICY_BEST_EFFORT, INVALID_ARGUMENT);
	DEMAND(policy <= NVML_VGPU_SCHEDULER_POLICY_FIXED_SHARE, INVALID_ARGUMENT);
	if (state->enableARRMode == NVML_VGPU_SCHEDULER_ARR_DISABLE)
		DEMAND(nanos >= MIN_TIME_SLICE && nanos <= MAX_TIME_SLICE, INVALID_ARGUMENT);
	else
		DEMAND(state->enableARRMode <= NVML_VGPU_SCHEDULER_ARR_ENABLE && !nanos, INVALID_ARGUMENT);
	REFUSE_UNLESS(!gpu.settings.mig_mode && !has_vgpus(&gpu), NOT_SUPPORTED);
	REFUSE_UNLESS(!gpu.settings.mixed_size || policy != NVML_VGPU_SCHEDULER_POLICY_FIXED_SHARE, NOT_SUPPORTED);
	gpu.settings.policy = policy;
	gpu.settings.time_slice_ns = nanos;
	TRY(store(&gpu));
	return DONE;
}
