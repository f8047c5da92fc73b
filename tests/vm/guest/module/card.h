/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */
/* An A100 80GB PCIe, and what the module and the NVML stand-in say to each other about it. */
#ifndef CARD_H
#define CARD_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define CARD_NAME "NVIDIA A100 80GB PCIe"
/* The most that the stand-ins take. A real one has 20 VFs and 14 types. */
#define CARD_VFS 32
#define CARD_TYPES 15
/* Ids follow position: the whole GPU, two halves, four quarters and eight slices. */
#define CARD_INSTANCES 15
#define CARD_COMPUTE_SLICES 7
#define NONE 0xffffffffu

struct card_type {
	__u32 id;
	const char *name;
	__u32 gigabytes, max;
	/* The id of its MIG profile. */
	__u32 profile;
	/* Where it may start in mixed-size mode, in gigabytes. */
	__u32 slot_count, slots[16];
};

static const struct card_type card_types[CARD_TYPES] = {
	{ 692, "GRID A100D-4C", 4, 20, NONE, 16, { 0, 6, 10, 16, 20, 26, 30, 36, 40, 46, 50, 56, 60, 66, 70, 76 } },
	{ 693, "GRID A100D-8C", 8, 10, NONE, 8, { 0, 12, 20, 32, 40, 52, 60, 72 } },
	{ 694, "GRID A100D-10C", 10, 8, NONE, 8, { 0, 10, 20, 30, 40, 50, 60, 70 } },
	{ 695, "GRID A100D-16C", 16, 5, NONE, 4, { 0, 24, 40, 64 } },
	{ 696, "GRID A100D-20C", 20, 4, NONE, 4, { 0, 20, 40, 60 } },
	{ 697, "GRID A100D-40C", 40, 2, NONE, 2, { 0, 40 } },
	{ 698, "GRID A100D-80C", 80, 1, NONE, 1, { 0 } },
	{ 699, "GRID A100D-1-10C", 10, 7, 19 },
	{ 700, "GRID A100D-2-20C", 20, 3, 14 },
	{ 701, "GRID A100D-3-40C", 40, 2, 9 },
	{ 702, "GRID A100D-4-40C", 40, 1, 5 },
	{ 703, "GRID A100D-7-80C", 80, 1, 0 },
	{ 707, "GRID A100D-1-10CME", 10, 1, 20 },
	{ 1054, "GRID A100D-1-20C", 20, 4, 15 },
	{ 9999, "GRID A100D-2C", 2, 32, NONE, 1, { 0 } },
};

/* The last type is made up, so that the benchmark can fill a GPU that has more VFs than a real one. */
static inline int card_type_count(__u32 total_vfs)
{
	return total_vfs > 20 ? CARD_TYPES : CARD_TYPES - 1;
}

static inline const struct card_type *card_type(__u32 id)
{
	for (int n = 0; n < CARD_TYPES; n++)
		if (card_types[n].id == id)
			return &card_types[n];
	return NULL;
}

struct card_instance {
	__u32 exists, profile, start, size;
	/* The profile id of the compute instance that starts at each slice, or 0. */
	__u32 compute[CARD_COMPUTE_SLICES];
};

/* NVML's part of the state. The library enforces its rules, and the module only keeps it. */
struct card_settings {
	__u32 mig_mode, mixed_size;
	/* 0 for the driver's defaults. */
	__u32 policy, time_slice_ns;
	struct card_instance instances[CARD_INSTANCES];
};

struct card_vgpu {
	/* 0 on an empty VF. */
	__u32 type;
	__u32 instance, slot, started;
	char uuid[40];
};

struct card_state {
	__u32 bus, branch, vgpu_host, clients, vfs, total_vfs;
	__u32 cuda_pid, cuda_instance, cuda_mps;
	__u32 recovery_action, nvlink;
	struct card_settings settings;
	struct card_vgpu vgpus[CARD_VFS];
};

struct card_note {
	char text[160];
};

/* On /dev/nvidiactl. The first two find the GPU by `bus`. */
#define CARD_GET _IOWR('F', 1, struct card_state)
#define CARD_SET _IOW('F', 2, struct card_state)
/* Puts a line in the kernel log, once. A sandboxed service has nowhere else to leave one. */
#define CARD_NOTE _IOW('F', 3, struct card_note)

#endif
