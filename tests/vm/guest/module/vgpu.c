// SPDX-License-Identifier: GPL-2.0
/* The VFs: which vGPUs fit on them, offered through mdev or through vendor VFIO. */
#include <linux/delay.h>
#include <linux/mdev.h>
#include <linux/module.h>
#include <linux/version.h>
#include <linux/vfio.h>

#include "driver.h"

static bool vendor_vfio;
module_param(vendor_vfio, bool, 0444);
MODULE_PARM_DESC(vendor_vfio, "offer vendor VFIO functions in place of mdev parents");

static char stall_on[16];
module_param_string(stall_on, stall_on, sizeof(stall_on), 0644);
MODULE_PARM_DESC(stall_on, "creating a vGPU on this VF hangs, unkillably, until the value changes");

static bool stalled;
module_param(stalled, bool, 0444);
MODULE_PARM_DESC(stalled, "whether one hangs now");

struct vf {
	struct gpu *gpu;
	struct pci_dev *function;
	struct card_vgpu *vgpu;
	struct node *node;
	/* Takes writers of current_vgpu_type in turn. */
	struct mutex retyping;
	char params[128];
	struct mdev_parent parent;
	struct mdev_type types[CARD_TYPES], *type_list[CARD_TYPES];
	char type_names[CARD_TYPES][8];
};

/* What a guest opens. */
struct node {
	struct vfio_device vfio;
	struct vf *vf;
};

static int type_count(struct vf *vf)
{
	return card_type_count(pci_sriov_get_totalvfs(vf->gpu->pf));
}

static bool find_instance(struct gpu *gpu, const struct card_type *type, struct card_vgpu *seat)
{
	for (int id = 0; id < CARD_INSTANCES; id++) {
		struct card_instance *instance = &gpu->settings.instances[id];
		bool is_free = instance->exists && instance->profile == type->profile;

		for (int vf = 0; vf < CARD_VFS; vf++)
			is_free &= !gpu->vgpus[vf].type || gpu->vgpus[vf].instance != id;
		if (is_free) {
			seat->instance = id;
			return true;
		}
	}
	return false;
}

static bool find_slot(struct gpu *gpu, const struct card_type *type, struct card_vgpu *seat)
{
	for (int n = 0; n < type->slot_count; n++) {
		__u32 start = type->slots[n];
		bool is_free = true;

		for (struct card_vgpu *other = gpu->vgpus; other < gpu->vgpus + CARD_VFS; other++)
			is_free &= !other->type || other->slot >= start + type->gigabytes ||
				   start >= other->slot + card_type(other->type)->gigabytes;
		if (is_free) {
			seat->slot = start;
			return true;
		}
	}
	return false;
}

static unsigned int count_vgpus(struct gpu *gpu, __u32 except_type)
{
	unsigned int count = 0;

	for (int vf = 0; vf < CARD_VFS; vf++)
		count += gpu->vgpus[vf].type && gpu->vgpus[vf].type != except_type;
	return count;
}

/* Where a new vGPU would sit, if it fits. The VFs of a GPU share its capacity. */
static bool find_seat(struct vf *vf, const struct card_type *type, struct card_vgpu *seat)
{
	struct gpu *gpu = vf->gpu;

	*seat = (struct card_vgpu){ .type = type->id, .instance = NONE, .slot = 0xffff };
	if (vf->vgpu->type || !gpu->bound || gpu->settings.mig_mode != (type->profile != NONE))
		return false;
	if (gpu->settings.mig_mode)
		return find_instance(gpu, type, seat);
	if (gpu->settings.mixed_size)
		return find_slot(gpu, type, seat);
	return !count_vgpus(gpu, type->id) && count_vgpus(gpu, 0) < type->max;
}

/* In mixed-size mode this hides types that would fit, as NVIDIA's does. */
static bool is_offered(struct vf *vf, const struct card_type *type)
{
	struct card_vgpu seat;
	bool offered;

	mutex_lock(&state_lock);
	offered = find_seat(vf, type, &seat) && (type->profile != NONE || count_vgpus(vf->gpu, 0) < type->max);
	mutex_unlock(&state_lock);
	return offered;
}

static int node_open(struct vfio_device *vfio)
{
	WRITE_ONCE(container_of(vfio, struct node, vfio)->vf->vgpu->started, 1);
	return 0;
}

static void node_close(struct vfio_device *vfio)
{
	WRITE_ONCE(container_of(vfio, struct node, vfio)->vf->vgpu->started, 0);
}

static const struct vfio_device_ops node_ops = {
	.name = "nvidia-vgpu",
	.open_device = node_open,
	.close_device = node_close,
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
	.release = vfio_free_device,
#endif
};

static void vacate(struct vf *vf)
{
	mutex_lock(&state_lock);
	memset(vf->vgpu, 0, sizeof(*vf->vgpu));
	vf->params[0] = '\0';
	mutex_unlock(&state_lock);
}

static int create_vgpu(struct vf *vf, const struct card_type *type, struct device *device)
{
	struct card_vgpu seat;
	struct node *node;
	bool fits;
	int error;

	if (sysfs_streq(stall_on, pci_name(vf->function))) {
		stalled = true;
		while (sysfs_streq(stall_on, pci_name(vf->function)))
			msleep(50);
		stalled = false;
	}
	mutex_lock(&state_lock);
	fits = find_seat(vf, type, &seat);
	if (fits) {
		strscpy(seat.uuid, vendor_vfio ? "" : dev_name(device), sizeof(seat.uuid));
		*vf->vgpu = seat;
	}
	mutex_unlock(&state_lock);
	if (!fits)
		return vendor_vfio ? -EIO : -EINVAL;

	node = vfio_alloc_device(node, vfio, device, &node_ops);
	error = PTR_ERR_OR_ZERO(node);
	if (!error) {
		node->vf = vf;
		error = vendor_vfio ? vfio_register_group_dev(&node->vfio) :
				      vfio_register_emulated_iommu_dev(&node->vfio);
		if (error)
			vfio_put_device(&node->vfio);
	}
	if (error)
		vacate(vf);
	else
		vf->node = node;
	return error;
}

/* The VFIO core makes this wait for as long as the device is open. */
static void remove_vgpu(struct vf *vf)
{
	if (!vf->node)
		return;
	vfio_unregister_group_dev(&vf->node->vfio);
	vfio_put_device(&vf->node->vfio);
	vf->node = NULL;
	vacate(vf);
}

/* The files below are on an mdev, or on the VF itself. */
static struct vf *vf_of(struct device *device)
{
	return dev_get_drvdata(vendor_vfio ? device : device->parent);
}

static ssize_t gpu_instance_id_show(struct device *device, struct device_attribute *attribute, char *out)
{
	struct card_vgpu *vgpu = vf_of(device)->vgpu;

	return vgpu->type ? sysfs_emit(out, "%u\n", vgpu->instance) : -ENXIO;
}

static ssize_t placement_id_show(struct device *device, struct device_attribute *attribute, char *out)
{
	struct card_vgpu *vgpu = vf_of(device)->vgpu;

	return vgpu->type ? sysfs_emit(out, "%u\n", vgpu->slot) : -ENXIO;
}

/* Nobody has published the form that NVIDIA's reads back in, so it is not the form written. */
static ssize_t vgpu_params_show(struct device *device, struct device_attribute *attribute, char *out)
{
	int length = 0;

	for (const char *at = vf_of(device)->params; *at; at++)
		length += sysfs_emit_at(out, length, *at == ',' ? "%c " : "%c", *at);
	return length + sysfs_emit_at(out, length, "\n");
}

static ssize_t vgpu_params_store(struct device *device, struct device_attribute *attribute, const char *text,
				 size_t size)
{
	struct vf *vf = vf_of(device);
	char kept[sizeof(vf->params)];

	if (!vf->vgpu->type)
		return -ENXIO;
	if (vf->vgpu->started)
		return -EPERM;
	/* NVIDIA's drops the last character, whatever it is. */
	strscpy(kept, text, min(size, sizeof(kept)));
	strscpy(vf->params, strim(kept), sizeof(vf->params));
	return size;
}

static ssize_t creatable_vgpu_types_show(struct device *device, struct device_attribute *attribute, char *out)
{
	int length = sysfs_emit(out, "ID    : vGPU Name\n");

	for (const struct card_type *type = card_types; type < card_types + type_count(vf_of(device)); type++)
		if (is_offered(vf_of(device), type))
			length += sysfs_emit_at(out, length, "%-6u: %s\n", type->id, type->name);
	return length;
}

static ssize_t current_vgpu_type_show(struct device *device, struct device_attribute *attribute, char *out)
{
	return sysfs_emit(out, "%u\n", vf_of(device)->vgpu->type);
}

static ssize_t current_vgpu_type_store(struct device *device, struct device_attribute *attribute,
				       const char *text, size_t size)
{
	struct vf *vf = vf_of(device);
	unsigned int id;
	int error = 0;

	if (kstrtouint(text, 10, &id))
		return -EINVAL;
	mutex_lock(&vf->retyping);
	if (!id)
		remove_vgpu(vf);
	else if (vf->node)
		error = -EPERM;
	else
		error = card_type(id) ? create_vgpu(vf, card_type(id), device) : -EINVAL;
	mutex_unlock(&vf->retyping);
	return error ?: size;
}

static DEVICE_ATTR_RO(gpu_instance_id);
static DEVICE_ATTR_RO(placement_id);
static DEVICE_ATTR_RW(vgpu_params);
static DEVICE_ATTR_RO(creatable_vgpu_types);
static DEVICE_ATTR_RW(current_vgpu_type);

static struct attribute *files[] = {
	&dev_attr_gpu_instance_id.attr,	     &dev_attr_placement_id.attr,      &dev_attr_vgpu_params.attr,
	&dev_attr_creatable_vgpu_types.attr, &dev_attr_current_vgpu_type.attr, NULL,
};

static umode_t file_mode(struct kobject *object, struct attribute *file, int position)
{
	bool is_binding = file == &dev_attr_gpu_instance_id.attr || file == &dev_attr_placement_id.attr;
	bool on_mdev = file == &dev_attr_vgpu_params.attr || (is_binding && branch >= 580);

	return vendor_vfio || on_mdev ? file->mode : 0;
}

static const struct attribute_group directory = { .name = "nvidia", .attrs = files, .is_visible = file_mode };
static const struct attribute_group *directories[] = { &directory, NULL };

static struct vf *vf_of_type(struct mdev_type *type)
{
	return container_of(type->parent, struct vf, parent);
}

static const struct card_type *card_type_of(struct mdev_type *type)
{
	return &card_types[type - vf_of_type(type)->types];
}

static int mdev_probe(struct mdev_device *mdev)
{
	return create_vgpu(vf_of_type(mdev->type), card_type_of(mdev->type), &mdev->dev);
}

static void mdev_remove(struct mdev_device *mdev)
{
	remove_vgpu(vf_of_type(mdev->type));
}

static unsigned int mdev_available(struct mdev_type *type)
{
	return is_offered(vf_of_type(type), card_type_of(type));
}

static ssize_t mdev_description(struct mdev_type *type, char *out)
{
	return sysfs_emit(out, "num_heads=1, frl_config=60, framebuffer=%uM, max_resolution=4096x2160, max_instance=%u\n",
			  card_type_of(type)->gigabytes * 1024, card_type_of(type)->max);
}

static struct mdev_driver mdev_driver = {
	.driver = { .name = "nvidia-vgpu-vfio", .owner = THIS_MODULE, .dev_groups = directories },
	.device_api = VFIO_DEVICE_API_PCI_STRING,
	.probe = mdev_probe,
	.remove = mdev_remove,
	.get_available = mdev_available,
	.show_description = mdev_description,
};

int vgpu_attach(struct gpu *gpu, struct pci_dev *function)
{
	struct vf *vf = devm_kzalloc(&function->dev, sizeof(*vf), GFP_KERNEL);

	if (!vf)
		return -ENOMEM;
	vf->gpu = gpu;
	vf->function = function;
	vf->vgpu = &gpu->vgpus[pci_iov_vf_id(function)];
	mutex_init(&vf->retyping);
	pci_set_drvdata(function, vf);
	if (vendor_vfio)
		return sysfs_create_group(&function->dev.kobj, &directory);
	for (int n = 0; n < CARD_TYPES; n++) {
		snprintf(vf->type_names[n], sizeof(vf->type_names[n]), "%u", card_types[n].id);
		vf->types[n].sysfs_name = vf->type_names[n];
		vf->types[n].pretty_name = card_types[n].name;
		vf->type_list[n] = &vf->types[n];
	}
	return mdev_register_parent(&vf->parent, &function->dev, &mdev_driver, vf->type_list, type_count(vf));
}

void vgpu_detach(struct pci_dev *function)
{
	struct vf *vf = pci_get_drvdata(function);

	if (vendor_vfio) {
		sysfs_remove_group(&function->dev.kobj, &directory);
		remove_vgpu(vf);
	} else {
		mdev_unregister_parent(&vf->parent);
	}
}

int vgpu_start(void)
{
	return vendor_vfio ? 0 : mdev_register_driver(&mdev_driver);
}

void vgpu_stop(void)
{
	if (!vendor_vfio)
		mdev_unregister_driver(&mdev_driver);
}
