/*
 * Usage: holder DEVICE_DIR keep-group|close-group [ANY]...
 * Opens a VFIO device as QEMU does, and returns once a child of its own has it. It prints the child's pid.
 */
#include <err.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int must(int result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

int main(int count, char **arguments)
{
	char path[256], link[256] = "";

	if (count < 3)
		errx(2, "too few arguments");
	snprintf(path, sizeof(path), "%s/iommu_group", arguments[1]);
	must(readlink(path, link, sizeof(link) - 1), path);
	snprintf(path, sizeof(path), "/dev/vfio/%s", basename(link));

	int container = must(open("/dev/vfio/vfio", O_RDWR), "/dev/vfio/vfio");
	int group = must(open(path, O_RDWR), path);

	must(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container), "joining the container");
	must(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU), "choosing the IOMMU");
	must(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, basename(strdup(arguments[1]))), "opening the device");
	if (!strcmp(arguments[2], "close-group")) {
		close(group);
		close(container);
	}

	int child = must(fork(), "fork");

	if (child)
		printf("%d\n", child);
	else
		pause();
	return 0;
}
