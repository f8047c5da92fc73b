/* Initialisation, handles, and the way to the module, which keeps all state. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>

#include "session.h"

static int control = -1;
static unsigned int depth;
static uint32_t session;

void note(const char *what, const char *function, const char *detail)
{
	struct card_note line;
	int channel = depth ? control : open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);

	snprintf(line.text, sizeof(line.text), "%s %s %s", what, function, detail);
	ioctl(channel, CARD_NOTE, &line);
	if (!depth)
		close(channel);
}

static nvmlReturn_t initialise(void)
{
	struct timespec now;

	if (!depth) {
		control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
		if (control < 0)
			return errno == ENXIO ? NVML_ERROR_DRIVER_NOT_LOADED : NVML_ERROR_NO_PERMISSION;
		/* A counter would start again whenever the library is loaded again. */
		clock_gettime(CLOCK_MONOTONIC, &now);
		session = now.tv_nsec;
	}
	depth++;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void)
{
	return initialise();
}

nvmlReturn_t nvmlInitWithFlags(unsigned int flags)
{
	DEMAND(flags == NVML_INIT_FLAG_NO_ATTACH, INVALID_ARGUMENT);
	TRY(initialise());
	return DONE;
}

nvmlReturn_t nvmlShutdown(void)
{
	DEMAND(depth > 0, UNINITIALIZED);
	if (!--depth)
		close(control);
	return NVML_SUCCESS;
}

void *pack(enum kind kind, unsigned int bus, unsigned int instance, unsigned int compute)
{
	struct handle parts = { kind, bus, instance, compute, session };
	void *handle;

	_Static_assert(sizeof(parts) == sizeof(handle), "a handle is a pointer");
	memcpy(&handle, &parts, sizeof(handle));
	return handle;
}

struct handle unpack(const void *handle)
{
	struct handle parts;

	memcpy(&parts, &handle, sizeof(parts));
	return parts;
}

bool is_handle(const void *handle, enum kind kind)
{
	return depth && unpack(handle).kind == kind && unpack(handle).session == session;
}

nvmlReturn_t load(unsigned int bus, struct card_state *gpu)
{
	DEMAND(depth > 0, UNINITIALIZED);
	*gpu = (struct card_state){ .bus = bus };
	return ioctl(control, CARD_GET, gpu) ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

nvmlReturn_t store(const struct card_state *gpu)
{
	if (!ioctl(control, CARD_SET, gpu))
		return NVML_SUCCESS;
	return errno == EPERM ? NVML_ERROR_NO_PERMISSION : NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device)
{
	unsigned int domain, bus, slot;
	char canonical[NVML_DEVICE_PCI_BUS_ID_BUFFER_SIZE];
	struct card_state gpu;

	DEMAND(bus_id && device && sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) == 3, INVALID_ARGUMENT);
	snprintf(canonical, sizeof(canonical), NVML_DEVICE_PCI_BUS_ID_FMT, domain, bus, slot);
	DEMAND(!strcmp(bus_id, canonical), INVALID_ARGUMENT);
	REFUSE_UNLESS(!domain && !slot, NOT_FOUND);
	TRY(load(bus, &gpu));
	*device = pack(DEVICE, bus, 0, 0);
	return DONE;
}
