/*
 * Usage: raw-file read|list|link|write PATH VALUE
 * Prints the bytes that one operation gives, or its errno. A shell would hide both.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int perform(const char *verb, const char *path, const char *value)
{
	char bytes[4096] = "";

	if (!strcmp(verb, "link"))
		return readlink(path, bytes, sizeof(bytes) - 1) < 0 ? -1 : puts(bytes);
	if (!strcmp(verb, "list")) {
		DIR *dir = opendir(path);

		for (struct dirent *entry; dir && (entry = readdir(dir));)
			if (entry->d_name[0] != '.')
				puts(entry->d_name);
		return dir ? 0 : -1;
	}

	int is_write = !strcmp(verb, "write"), file = open(path, is_write ? O_WRONLY : O_RDONLY);

	if (file < 0)
		return -1;
	if (is_write)
		return write(file, bytes, snprintf(bytes, sizeof(bytes), "%s\n", value));
	return read(file, bytes, sizeof(bytes) - 1) < 0 ? -1 : fputs(bytes, stdout);
}

int main(int count, char **arguments)
{
	if (count != 4)
		return 2;
	if (perform(arguments[1], arguments[2], arguments[3]) < 0)
		printf("errno %d", errno);
	return 0;
}
