//! A test of Nova's files and `on_change`, under the unit's sandbox and systemd's ordering.

use crate::host::retyped_config;
use crate::machine::TestVm;

const NOVA: &str = r#"
[nova]
release = 29
config_file = "/etc/nova/nova.conf.d/vgpuctl.conf"
provider_config_file = "/var/lib/nova/provider_config/vgpuctl.yaml"
on_change = "systemctl restart nova-compute"
"#;

/// nova-compute is ordered after vgpuctl, so a start or reload that waited for its restart would never end.
#[test]
fn the_service_writes_nova_s_files_and_restarts_it() {
    let (machine, _) = TestVm::boot_reference(NOVA);
    machine.wait_for("grep nvidia-697 /run/seen-by-nova");
    machine.sh("test -s /var/lib/nova/provider_config/vgpuctl.yaml");

    machine.reload(&format!("{}{NOVA}", retyped_config()));
    machine.wait_for("grep nvidia-696 /run/seen-by-nova");
    assert_eq!(machine.sh("journalctl --quiet CODE=on-change-failed"), "");
}
