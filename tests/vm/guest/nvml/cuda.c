/* The one process that the module's parameters say is running CUDA. */
#include "session.h"

/* Instance 0 stands for the whole of a GPU that is not in MIG mode. */
static bool runs_cuda(const struct card_state *gpu)
{
	if (gpu->settings.mig_mode)
		return gpu->cuda_pid && gpu->settings.instances[gpu->cuda_instance].exists;
	return gpu->cuda_pid && !gpu->cuda_instance;
}

static nvmlReturn_t list(nvmlDevice_t device, bool of_mps, unsigned int *count, nvmlProcessInfo_t *processes)
{
	LOAD(device, DEVICE);
	REFUSE_UNLESS(!gpu.settings.mig_mode || !geteuid(), NO_PERMISSION);
	DEMAND(processes && *count > 0, INSUFFICIENT_SIZE);
	memset(processes, 0xee, *count * sizeof(*processes));
	*count = runs_cuda(&gpu) && gpu.cuda_mps == of_mps;
	if (*count)
		*processes = (nvmlProcessInfo_t){
			.pid = gpu.cuda_pid,
			.usedGpuMemory = 1ull << 30,
			.gpuInstanceId = gpu.settings.mig_mode ? gpu.cuda_instance : NONE,
		};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *count,
						     nvmlProcessInfo_t *processes)
{
	TRY(list(device, false, count, processes));
	return DONE;
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *count,
							nvmlProcessInfo_t *processes)
{
	TRY(list(device, true, count, processes));
	return DONE;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
					     unsigned int *count, unsigned long long since)
{
	LOAD(device, DEVICE);
	DEMAND(!since && samples && *count > 0, INVALID_ARGUMENT);
	REFUSE_UNLESS(!gpu.settings.mig_mode, NOT_SUPPORTED);
	REFUSE_UNLESS(runs_cuda(&gpu), NOT_FOUND);
	memset(samples, 0xee, *count * sizeof(*samples));
	*samples = (nvmlProcessUtilizationSample_t){ .pid = gpu.cuda_pid, .smUtil = 31, .memUtil = 32 };
	*count = 1;
	return DONE;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
	LOAD(device, DEVICE);
	DEMAND(major && minor && major != minor, INVALID_ARGUMENT);
	*major = 8;
	*minor = 0;
	return DONE;
}
