import type { Step } from "../api/types";

export function describeStep(step: Step): string {
  switch (step.action) {
    case "bind_driver":
      return `Bind the driver ${step.driver}`;
    case "remove_vgpu":
      return `Remove ${step.type_name} from ${step.parent}`;
    case "destroy_mig_instance":
      return `Destroy the MIG instance ${step.profile} at slice ${step.start}`;
    case "disable_vfs":
      return "Disable the VFs";
    case "reset_gpu":
      return "Reset the GPU";
    case "set_mig_mode":
      return `Turn MIG mode ${step.enabled ? "on" : "off"}`;
    case "cancel_mig_mode_change":
      return "Cancel the pending change of MIG mode";
    case "enable_vfs":
      return `Enable ${step.count} VFs`;
    case "create_mig_instance":
      return `Create the MIG instance ${step.profile} at slice ${step.start}`;
    case "set_compute_instances":
      return `Set the compute instances at slice ${step.start} to ${step.compute.join(", ")}`;
    case "set_mixed_size":
      return `Turn mixed sizes ${step.enabled ? "on" : "off"}`;
    case "set_scheduler":
      return `Set the scheduler to ${step.policy}`;
    case "create_vgpu":
      return `Create ${step.type_name} on ${step.parent}`;
    case "set_params":
      return `Set the parameters of ${step.type_name} on ${step.parent}`;
    case "define_vgpu":
      return `Define ${step.type_name} on ${step.parent}`;
    case "undefine_vgpu":
      return `Undefine ${step.type_name} on ${step.parent}`;
  }
}

const DESTRUCTIVE_ACTIONS: Step["action"][] = [
  "remove_vgpu",
  "destroy_mig_instance",
  "disable_vfs",
  "reset_gpu",
  "undefine_vgpu",
];

export function isDestructive(step: Step): boolean {
  return DESTRUCTIVE_ACTIONS.includes(step.action);
}
