/*
 * Stands in for libnvidia-ml. The compiler holds each function to its prototype in NVIDIA's header.
 *
 * vgpuctl takes several error codes for "this driver lacks that" and carries on, so returning one
 * would not fail a test. A wrong call is therefore noted in the kernel log, which every test reads.
 */
#ifndef SESSION_H
#define SESSION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "../module/card.h"

enum kind { DEVICE = 1, GPU_INSTANCE, COMPUTE_INSTANCE };

/* What a handle is made of. It is of one kind, and dies with its session. */
struct handle {
	uint8_t kind, bus, instance, compute;
	uint32_t session;
};

void *pack(enum kind kind, unsigned int bus, unsigned int instance, unsigned int compute);
struct handle unpack(const void *handle);
bool is_handle(const void *handle, enum kind kind);
nvmlReturn_t load(unsigned int bus, struct card_state *gpu);
nvmlReturn_t store(const struct card_state *gpu);
void note(const char *what, const char *function, const char *detail);

/* The GPU's answer to a call that is sound. */
#define REFUSE_UNLESS(condition, code) \
	do { \
		if (!(condition)) \
			return NVML_ERROR_##code; \
	} while (0)

/* The caller's mistake. */
#define DEMAND(condition, code) \
	do { \
		if (!(condition)) \
			return note("misuse of", __func__, #condition), NVML_ERROR_##code; \
	} while (0)

#define TRY(call) \
	do { \
		nvmlReturn_t result = (call); \
		if (result != NVML_SUCCESS) \
			return result; \
	} while (0)

/* Declares `gpu`, the state of the GPU that a handle belongs to. */
#define LOAD(handle, kind) \
	struct card_state gpu; \
	DEMAND(is_handle(handle, kind), INVALID_ARGUMENT); \
	TRY(load(unpack(handle).bus, &gpu))

#define DONE (note("answered", __func__, ""), NVML_SUCCESS)

#endif
