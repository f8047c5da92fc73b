/*
 * Usage: time-mdev UUID PATH TEXT ordinary|first
 * Writes TEXT to PATH, and waits until the kernel announces that the mdev is bound to its driver. It prints how
 * many microseconds that came after the start of the write, and after its end.
 *
 * It watches at real-time priority, so that no process that the write wakes can come between an event and its
 * time. With `first` the write has that priority too.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void set_priority(int priority)
{
	if (sched_setscheduler(0, priority ? SCHED_FIFO : SCHED_OTHER, &(struct sched_param){ priority }))
		err(1, "priority");
}

static void write_timed(const char *path, const char *text, long *times)
{
	int file;

	/* Once before, so that no page fault of its own is timed. */
	times[0] = microseconds();
	times[0] = microseconds();
	file = open(path, O_WRONLY);
	if (file < 0 || write(file, text, strlen(text)) < 0 || close(file))
		err(1, "%s", path);
	times[1] = microseconds();
}

int main(int count, char **arguments)
{
	struct sockaddr_nl kernel = { .nl_family = AF_NETLINK, .nl_groups = 1 };
	int events = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_KOBJECT_UEVENT);
	long *times = mmap(NULL, 2 * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), bound;
	char event[4096] = "";

	if (count != 5 || times == MAP_FAILED)
		return 2;
	if (bind(events, (struct sockaddr *)&kernel, sizeof(kernel)))
		err(1, "netlink");
	set_priority(1);
	if (!strcmp(arguments[4], "first")) {
		write_timed(arguments[2], arguments[3], times);
	} else if (!fork()) {
		set_priority(0);
		write_timed(arguments[2], arguments[3], times);
		return 0;
	}
	while (strncmp(event, "bind@", 5) || !strstr(event, arguments[1]))
		if (recv(events, event, sizeof(event) - 1, 0) < 0)
			err(1, "netlink");
	bound = microseconds();
	wait(NULL);
	printf("%ld %ld\n", bound - times[0], bound - times[1]);
	return 0;
}
