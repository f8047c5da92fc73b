/* What a reset depends on: the recovery action, NVLink and persistence mode. */
#include "session.h"

#define LINKS 12

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t *mode)
{
	LOAD(device, DEVICE);
	*mode = NVML_FEATURE_DISABLED;
	return DONE;
}

/* The call succeeds even if the driver lacks the field. Only the field's own code says so. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values)
{
	LOAD(device, DEVICE);
	DEMAND(values && count == 1 && values->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, INVALID_ARGUMENT);
	memset(&values->value, 0xee, sizeof(values->value));
	values->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
	values->nvmlReturn = gpu.branch >= 565 ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
	if (values->nvmlReturn == NVML_SUCCESS)
		values->value.uiVal = gpu.recovery_action;
	return DONE;
}

/* Only the last link is ever up, so that a caller which stops early misses it. */
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned int link, nvmlEnableState_t *state)
{
	LOAD(device, DEVICE);
	REFUSE_UNLESS(link < LINKS, INVALID_ARGUMENT);
	*state = gpu.nvlink && link == LINKS - 1 ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
	return DONE;
}
