/*
 * Usage: time-mdev UUID
 * Removes the mdev, and waits until the kernel announces that it is bound to its driver again. It prints how many
 * microseconds that came after the end of the removal.
 *
 * It runs at real-time priority, so that no process that the removal wakes can come between an event and its time.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static long microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void remove_mdev(const char *uuid)
{
	char path[128];
	int file;

	snprintf(path, sizeof(path), "/sys/bus/mdev/devices/%s/remove", uuid);
	file = open(path, O_WRONLY);
	if (file < 0 || write(file, "1", 1) < 0 || close(file))
		err(1, "%s", path);
}

int main(int count, char **arguments)
{
	struct sockaddr_nl kernel = { .nl_family = AF_NETLINK, .nl_groups = 1 };
	int events = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_KOBJECT_UEVENT);
	char event[4096] = "";
	long removed;

	if (count != 2)
		return 2;
	if (bind(events, (struct sockaddr *)&kernel, sizeof(kernel)))
		err(1, "netlink");
	if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }))
		err(1, "priority");
	remove_mdev(arguments[1]);
	removed = microseconds();
	while (strncmp(event, "bind@", 5) || !strstr(event, arguments[1]))
		if (recv(events, event, sizeof(event) - 1, 0) < 0)
			err(1, "netlink");
	printf("%ld\n", microseconds() - removed);
	return 0;
}
