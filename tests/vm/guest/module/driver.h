/* SPDX-License-Identifier: GPL-2.0 */
#ifndef DRIVER_H
#define DRIVER_H

#include <linux/mutex.h>
#include <linux/pci.h>

#include "card.h"

struct gpu {
	struct pci_dev *pf;
	struct proc_dir_entry *proc, *capabilities;
	bool bound, unbind_locked;
	struct card_settings settings;
	struct card_vgpu vgpus[CARD_VFS];
};

/* Guards every struct gpu. It is never held across anything that waits. */
extern struct mutex state_lock;
extern unsigned int branch;

int vgpu_start(void);
void vgpu_stop(void);
int vgpu_attach(struct gpu *gpu, struct pci_dev *function);
void vgpu_detach(struct pci_dev *function);

#endif
