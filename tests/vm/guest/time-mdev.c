/*
 * Usage: time-mdev UUID PATH TEXT
 * Writes TEXT to PATH, and prints two times in microseconds: how long the write took, and how long after
 * its end the kernel announced that the mdev is bound to its driver.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/netlink.h>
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

int main(int count, char **arguments)
{
	struct sockaddr_nl kernel = { .nl_family = AF_NETLINK, .nl_groups = 1 };
	int events = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_KOBJECT_UEVENT), file;
	char event[4096] = "";
	long began, written;

	if (count != 4)
		return 2;
	if (bind(events, (struct sockaddr *)&kernel, sizeof(kernel)))
		err(1, "netlink");
	began = microseconds();
	file = open(arguments[2], O_WRONLY);
	if (file < 0 || write(file, arguments[3], strlen(arguments[3])) < 0 || close(file))
		err(1, "%s", arguments[2]);
	written = microseconds();
	while (strncmp(event, "bind@", 5) || !strstr(event, arguments[1]))
		if (recv(events, event, sizeof(event) - 1, 0) < 0)
			err(1, "netlink");
	printf("%ld %ld\n", written - began, microseconds() - written);
	return 0;
}
