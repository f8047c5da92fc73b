// SPDX-License-Identifier: GPL-2.0
/* Stands in for NVIDIA's vGPU host driver: the GPUs, /proc/driver/nvidia and /dev/nvidiactl. */
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/uaccess.h>

#include "driver.h"

#define MAJOR_NUMBER 195

unsigned int branch = 580;
module_param(branch, uint, 0444);
MODULE_PARM_DESC(branch, "below 580, the driver lacks what older branches lack");

static bool compute;
module_param(compute, bool, 0444);
MODULE_PARM_DESC(compute, "be the ordinary driver, which has MIG and no vGPUs");

static unsigned int uvm_major = 500;
module_param(uvm_major, uint, 0444);
MODULE_PARM_DESC(uvm_major, "the major of nvidia-uvm, and one less than that of nvidia-caps");

static unsigned int cuda_pid, cuda_instance;
module_param(cuda_pid, uint, 0644);
MODULE_PARM_DESC(cuda_pid, "a process to report as running CUDA");
module_param(cuda_instance, uint, 0644);
MODULE_PARM_DESC(cuda_instance, "the MIG instance that it runs in, on a GPU in MIG mode");

static bool cuda_mps;
module_param(cuda_mps, bool, 0644);
MODULE_PARM_DESC(cuda_mps, "it is a client of MPS");

static unsigned int recovery_action;
module_param(recovery_action, uint, 0644);
MODULE_PARM_DESC(recovery_action, "what every GPU needs, by NVML's numbers");

static bool nvlink;
module_param(nvlink, bool, 0644);
MODULE_PARM_DESC(nvlink, "every GPU has an NVLink that is up");

static int log_xid(const char *text, const struct kernel_param *unused)
{
	pr_warn("NVRM: Xid %s", text);
	return 0;
}

static const struct kernel_param_ops xid_ops = { .set = log_xid };
module_param_cb(xid, &xid_ops, NULL, 0200);
MODULE_PARM_DESC(xid, "the rest of a line to log as an Xid");

DEFINE_MUTEX(state_lock);
static struct gpu gpus[8];
static unsigned int clients;
static struct proc_dir_entry *proc_root, *proc_gpus, *proc_caps, *proc_capabilities;
static struct card_note notes[128];

static struct gpu *gpu_on_bus(unsigned int bus)
{
	for (int n = 0; n < ARRAY_SIZE(gpus); n++)
		if (gpus[n].pf && gpus[n].pf->bus->number == bus)
			return &gpus[n];
	return NULL;
}

static int minor_of(const struct gpu *gpu)
{
	int minor = 0;

	for (int n = 0; n < ARRAY_SIZE(gpus) && gpus[n].pf; n++)
		minor += gpus[n].pf->bus->number < gpu->pf->bus->number;
	return minor;
}

static int information_show(struct seq_file *out, void *unused)
{
	struct gpu *gpu = out->private;

	seq_printf(out, "Model: \t\t %s\nBus Location: \t %s\nDevice Minor: \t %d\n", CARD_NAME,
		   pci_name(gpu->pf), minor_of(gpu));
	return 0;
}

static int access_show(struct seq_file *out, void *unused)
{
	seq_puts(out, "DeviceFileModify: 1\n");
	return 0;
}

static struct proc_dir_entry *numbered_dir(const char *word, int number, struct proc_dir_entry *parent)
{
	char name[16];

	snprintf(name, sizeof(name), "%s%d", word, number);
	return proc_mkdir(name, parent);
}

/* A file for each compute instance that exists. */
static void list_capabilities(struct gpu *gpu)
{
	struct proc_dir_entry *mig;

	proc_remove(gpu->capabilities);
	gpu->capabilities = numbered_dir("gpu", minor_of(gpu), proc_capabilities);
	mig = proc_mkdir("mig", gpu->capabilities);
	for (int id = 0; id < CARD_INSTANCES; id++) {
		const struct card_instance *instance = &gpu->settings.instances[id];
		struct proc_dir_entry *dir = instance->exists ? numbered_dir("gi", id, mig) : NULL;

		for (int start = 0; dir && start < CARD_COMPUTE_SLICES; start++)
			if (instance->compute[start])
				proc_create_single("access", 0444, numbered_dir("ci", start, dir), access_show);
	}
}

static int version_show(struct seq_file *out, void *unused)
{
	seq_printf(out, "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  %u.65.06  Release Build\n", branch);
	return 0;
}

/* After two for the host, each GPU has a number for each instance and for its eight compute instances. */
static int mig_minors_show(struct seq_file *out, void *unused)
{
	int minor = 3;

	seq_puts(out, "config 1\nmonitor 2\n");
	for (int n = 0; n < ARRAY_SIZE(gpus) * CARD_INSTANCES; n++) {
		seq_printf(out, "gpu%d/gi%d/access %d\n", n / CARD_INSTANCES, n % CARD_INSTANCES, minor++);
		for (int id = 0; id < 8; id++)
			seq_printf(out, "gpu%d/gi%d/ci%d/access %d\n", n / CARD_INSTANCES, n % CARD_INSTANCES, id, minor++);
	}
	return 0;
}

static ssize_t unbind_lock_read(struct file *file, char __user *to, size_t size, loff_t *offset)
{
	struct gpu *gpu = pde_data(file_inode(file));

	return simple_read_from_buffer(to, size, offset, READ_ONCE(gpu->unbind_locked) ? "1\n" : "0\n", 2);
}

/* As with NVIDIA's, only reading back shows a refusal. */
static ssize_t unbind_lock_write(struct file *file, const char __user *from, size_t size, loff_t *offset)
{
	struct gpu *gpu = pde_data(file_inode(file));
	unsigned int wanted;
	int error = kstrtouint_from_user(from, size, 10, &wanted);

	if (error)
		return error;
	mutex_lock(&state_lock);
	gpu->unbind_locked = wanted && !clients;
	for (int vf = 0; vf < CARD_VFS; vf++)
		gpu->unbind_locked &= !gpu->vgpus[vf].started;
	mutex_unlock(&state_lock);
	return size;
}

static const struct proc_ops unbind_lock_ops = {
	.proc_read = unbind_lock_read,
	.proc_write = unbind_lock_write,
	.proc_lseek = default_llseek,
};

static int control_open(struct inode *inode, struct file *file)
{
	mutex_lock(&state_lock);
	clients++;
	mutex_unlock(&state_lock);
	return 0;
}

static int control_release(struct inode *inode, struct file *file)
{
	mutex_lock(&state_lock);
	clients--;
	mutex_unlock(&state_lock);
	return 0;
}

static long take_note(struct card_note *note)
{
	int n = 0;

	note->text[sizeof(note->text) - 1] = '\0';
	while (n < ARRAY_SIZE(notes) && notes[n].text[0])
		if (!strcmp(notes[n++].text, note->text))
			return 0;
	if (n < ARRAY_SIZE(notes))
		notes[n] = *note;
	pr_info("nvml: %s\n", note->text);
	return 0;
}

static long exchange_state(unsigned int command, struct card_state *state)
{
	struct gpu *gpu = gpu_on_bus(state->bus);

	if (!gpu || !gpu->bound || gpu->unbind_locked)
		return -ENODEV;
	if (command == CARD_SET) {
		/* NVIDIA's test for an administrator, which the service's unit has to leave it. */
		if (!capable(CAP_SYS_ADMIN))
			return -EPERM;
		gpu->settings = state->settings;
		list_capabilities(gpu);
	}
	state->branch = branch;
	state->vgpu_host = !compute;
	state->clients = clients;
	state->vfs = pci_num_vf(gpu->pf);
	state->total_vfs = pci_sriov_get_totalvfs(gpu->pf);
	state->cuda_pid = cuda_pid;
	state->cuda_instance = cuda_instance;
	state->cuda_mps = cuda_mps;
	state->recovery_action = recovery_action;
	state->nvlink = nvlink;
	state->settings = gpu->settings;
	memcpy(state->vgpus, gpu->vgpus, sizeof(state->vgpus));
	return 0;
}

static long control_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	void __user *theirs = (void __user *)address;
	void *ours;
	long error;

	if (command != CARD_GET && command != CARD_SET && command != CARD_NOTE)
		return -ENOTTY;
	ours = memdup_user(theirs, _IOC_SIZE(command));
	if (IS_ERR(ours))
		return PTR_ERR(ours);
	mutex_lock(&state_lock);
	error = command == CARD_NOTE ? take_note(ours) : exchange_state(command, ours);
	mutex_unlock(&state_lock);
	if (!error && command == CARD_GET && copy_to_user(theirs, ours, _IOC_SIZE(command)))
		error = -EFAULT;
	kfree(ours);
	return error;
}

static const struct file_operations control_ops = {
	.owner = THIS_MODULE,
	.open = control_open,
	.release = control_release,
	.unlocked_ioctl = control_ioctl,
};

static int probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct gpu *gpu = gpu_on_bus(pci_physfn(function)->bus->number);

	if (!gpu)
		return -ENODEV;
	if (function->is_virtfn)
		return vgpu_attach(gpu, function);
	gpu->proc = proc_mkdir(pci_name(function), proc_gpus);
	proc_create_single_data("information", 0444, gpu->proc, information_show, gpu);
	if (!compute)
		proc_create_data("unbindLock", 0644, gpu->proc, &unbind_lock_ops, gpu);
	WRITE_ONCE(gpu->bound, true);
	return 0;
}

static void remove(struct pci_dev *function)
{
	struct gpu *gpu = gpu_on_bus(function->bus->number);
	__u32 mig_mode;

	if (function->is_virtfn) {
		vgpu_detach(function);
		return;
	}
	/* NVIDIA's does not refuse a GPU that is open: it waits, unkillably. */
	while (!READ_ONCE(gpu->unbind_locked) && READ_ONCE(clients))
		msleep(50);
	proc_remove(gpu->proc);
	mutex_lock(&state_lock);
	mig_mode = gpu->settings.mig_mode;
	memset(&gpu->settings, 0, sizeof(gpu->settings));
	gpu->settings.mig_mode = mig_mode;
	list_capabilities(gpu);
	gpu->bound = gpu->unbind_locked = false;
	mutex_unlock(&state_lock);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, 0x20b5) }, {} };

/* It has no sriov_configure, because NVIDIA's has none. */
static struct pci_driver pci_driver = {
	.name = "nvidia",
	.id_table = ids,
	.probe = probe,
	.remove = remove,
	.driver_managed_dma = true,
};

static int __init start(void)
{
	struct pci_dev *function = NULL;
	int count = 0, error;

	for_each_pci_dev(function)
		if (function->is_physfn && pci_match_id(ids, function) && count < ARRAY_SIZE(gpus))
			gpus[count++].pf = function;
	error = register_chrdev(MAJOR_NUMBER, "nvidia", &control_ops);
	if (error)
		return error;
	/* These two only show in /proc/devices. */
	error = register_chrdev_region(MKDEV(uvm_major, 0), 1, "nvidia-uvm");
	if (error)
		goto no_uvm;
	error = register_chrdev_region(MKDEV(uvm_major + 1, 0), 1, "nvidia-caps");
	if (error)
		goto no_caps;
	error = vgpu_start();
	if (error)
		goto no_vgpus;
	proc_root = proc_mkdir("driver/nvidia", NULL);
	proc_gpus = proc_mkdir("gpus", proc_root);
	proc_capabilities = proc_mkdir("capabilities", proc_root);
	proc_create_single("version", 0444, proc_root, version_show);
	proc_caps = proc_mkdir("driver/nvidia-caps", NULL);
	proc_create_single("mig-minors", 0444, proc_caps, mig_minors_show);
	error = pci_register_driver(&pci_driver);
	if (!error)
		return 0;
	proc_remove(proc_caps);
	proc_remove(proc_root);
	vgpu_stop();
no_vgpus:
	unregister_chrdev_region(MKDEV(uvm_major + 1, 0), 1);
no_caps:
	unregister_chrdev_region(MKDEV(uvm_major, 0), 1);
no_uvm:
	unregister_chrdev(MAJOR_NUMBER, "nvidia");
	return error;
}

static void __exit stop(void)
{
	/* VFs do not outlast NVIDIA's driver. */
	for (int n = 0; n < ARRAY_SIZE(gpus) && gpus[n].pf; n++) {
		device_lock(&gpus[n].pf->dev);
		pci_disable_sriov(gpus[n].pf);
		device_unlock(&gpus[n].pf->dev);
	}
	pci_unregister_driver(&pci_driver);
	proc_remove(proc_caps);
	proc_remove(proc_root);
	vgpu_stop();
	unregister_chrdev_region(MKDEV(uvm_major + 1, 0), 1);
	unregister_chrdev_region(MKDEV(uvm_major, 0), 1);
	unregister_chrdev(MAJOR_NUMBER, "nvidia");
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("Stands in for NVIDIA's vGPU host driver in tests");
MODULE_LICENSE("GPL");
