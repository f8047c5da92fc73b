/*
 * Usage: floor <LIST
 * The least that building GPUs can cost: one process that makes the writes and syncs, and checks nothing.
 * Each line of the list is one of
 *   write PATH TEXT    one write to a kernel file
 *   mkdir PATH -       a directory that outlasts a power cut
 *   store PATH SIZE    a file of that size, synced and put in place by rename
 */
#include <err.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int put(const char *path, int flags, const char *bytes, size_t size)
{
	int file = open(path, O_WRONLY | flags, 0644);

	if (file < 0 || write(file, bytes, size) != size)
		err(1, "%s", path);
	return file;
}

static void sync_and_close(int file)
{
	if (fsync(file) || close(file))
		err(1, "fsync");
}

int main(void)
{
	static char content[1 << 20], verb[8], path[256], value[64], temporary[264];

	while (scanf("%7s %255s %62s", verb, path, value) == 3) {
		if (!strcmp(verb, "write")) {
			/* A lone dash stands for an empty line. */
			strcat(strcmp(value, "-") ? value : strcpy(value, ""), "\n");
			close(put(path, 0, value, strlen(value)));
			continue;
		}
		if (!strcmp(verb, "store")) {
			snprintf(temporary, sizeof(temporary), "%s.new", path);
			sync_and_close(put(temporary, O_CREAT | O_TRUNC, content, atoi(value) % sizeof(content)));
		}
		if (strcmp(verb, "store") ? mkdir(path, 0755) : rename(temporary, path))
			err(1, "%s", path);
		sync_and_close(open(dirname(path), O_RDONLY));
	}
	return 0;
}
