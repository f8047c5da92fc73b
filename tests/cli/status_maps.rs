//! Tests of the maps that `status` draws, and of how it shows names that come from outside.

use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, field_of_each, reference_with_sliced_type,
    run,
};

#[test]
fn each_kind_of_layout_has_its_map() {
    for (model, body, sim_commands, expected) in [
        (
            "a100-80gb",
            "vgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }",
            &["start-guest render-1 --vgpu 0000:65:00.5"][..],
            "
  ┌───────────────────┬───────────────────┬───────────────────┬─────────┬─────────┐
  │ 2g.20gb           │ 2g.20gb           │ 2g.20gb           │ 1g.10gb │ unusable│
  │ idle              │ render-1          │ idle              │ idle    │         │
  └───────────────────┴───────────────────┴───────────────────┴─────────┴─────────┘
",
        ),
        (
            "a30",
            "mig_devices = { \"2g.12gb\" = 1, \"1g.6gb\" = 1 }",
            &["start-process train --gpu 0000:65:00.0 --cuda --slice 0"],
            "
  ┌───────────────────┬───────────────────┬───────────────────────────────────────┐
  │ 1g.6gb            │ free              │ 2g.12gb                               │
  │ train             │                   │ no vGPU                               │
  └───────────────────┴───────────────────┴───────────────────────────────────────┘
",
        ),
        (
            "a100-80gb",
            "vgpus = { A100D-20C = 2 }",
            &["start-guest a-name-too-long-for-its-box --vgpu 0000:65:00.4"],
            "
  ┌───────────────────┬───────────────────┬───────────────────────────────────────┐
  │ 20C               │ 20C               │ free                                  │
  │a-name-too-long-fo…│ idle              │ 40 GiB                                │
  └───────────────────┴───────────────────┴───────────────────────────────────────┘
",
        ),
        (
            "l40s",
            "vgpus = { L40S-24Q = 1, L40S-12Q = 1, L40S-6Q = 1 }",
            &[
                "start-guest resting --vgpu 0000:65:00.5",
                "stop-guest resting",
            ],
            "
  ┌───────────────────────────────────────┬───────────────────┬─────────┬─────────┐
  │ 24Q                                   │ 12Q               │ 6Q      │ free    │
  │ idle                                  │ resting           │ idle    │ 6 GiB   │
  └───────────────────────────────────────┴───────────────────┴─────────┴─────────┘
",
        ),
        (
            "a40",
            "passthrough = true",
            &["start-guest whole --vgpu 0000:65:00.0"],
            "
  ┌───────────────────────────────────────────────────────────────────────────────┐
  │ passed through                                                                │
  │ whole                                                                         │
  └───────────────────────────────────────────────────────────────────────────────┘
",
        ),
    ] {
        let host = TestHost::converged(
            &format!("--gpu {model}@{SLICED_GPU}"),
            &definition(SLICED_GPU, body),
        );
        for sim_command in sim_commands {
            host.run_ok(&format!("sim {sim_command}"));
        }
        host.run_ok("status").stdout_has(expected);
    }
}

#[test]
fn status_lists_each_vgpu_with_its_guest() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.run_ok("status").stdout_has(
        "
  PARENT        TYPE            UUID                                  USE   GUEST
  0000:65:00.4  GRID A100D-40C  18676236-88e2-5b11-90d6-4f9202351bb5  held  render-1
  0000:65:00.5  GRID A100D-40C  c53ebe2a-9678-5e86-8bc2-77f8328cb250  idle
",
    );
}

#[test]
fn a_guest_s_name_is_exact_in_json_and_harmless_in_text() {
    for (name, shown) in [
        ("a<b>&amp;'\"]]>", "a<b>&amp;'\"]]>"),
        ("comma,,and space", "comma,,and space"),
        ("déjà-日本語", "déjà-日本語"),
        ("two\nlines", "two\\nlines"),
    ] {
        let host = TestHost::with_reference_layout();
        let mut start_guest = host.command("sim start-guest --vgpu 0000:65:00.4");
        run(start_guest.arg(name)).exits(0);
        host.configure(&reference_with_sliced_type("nvidia-694"));
        for usage in ["held", "claimed"] {
            let vgpu = host.run_json("status", 0)["gpus"][1]["vgpus"][0].take();
            assert_eq!(
                (vgpu["use"].as_str(), field_of_each(&vgpu["guests"], "name")),
                (Some(usage), vec![name])
            );
            host.run_ok("status")
                .stdout_has(&format!("{usage}  {shown}\n"));
            host.run("apply").exits(3).stderr_has(shown);
            run(host.command("sim stop-guest").arg(name)).exits(0);
        }
    }
}

#[test]
fn control_characters_in_a_domain_s_name_never_reach_the_terminal() {
    let host = TestHost::with_reference_layout();
    // XML has no way to write ESC, but does let through a carriage return and the one-character CSI.
    host.write(
        "etc/libvirt/qemu/odd.xml",
        "<domain><name>a&#13;b&#x9b;2Jc</name><uuid>5b1c0000-0000-4000-8000-000000000001</uuid><devices>
         <hostdev mode='subsystem' type='mdev' model='vfio-pci'>
         <source><address uuid='18676236-88e2-5b11-90d6-4f9202351bb5'/></source></hostdev></devices></domain>",
    );
    host.configure(&reference_with_sliced_type("nvidia-694"));
    for (verb, status) in [("status", 0), ("plan", 3), ("apply", 3)] {
        let output = host.run(verb).exits(status);
        let printed = format!("{}{}", output.stdout, output.stderr);
        assert!(printed.contains("a\\rb\\u{9b}2Jc"), "{output}");
        assert!(
            !printed.contains(|c: char| c.is_control() && c != '\n'),
            "{output}"
        );
    }
}

#[test]
fn a_placement_that_the_driver_does_not_report_is_a_question_mark_with_a_legend() {
    let host = TestHost::converged("--driver 535", REFERENCE_CONFIG);
    host.run_ok("status")
        .stdout_has("│ ?                 │ idle    │")
        .stdout_has("? = the driver does not say");
    assert!(
        !TestHost::with_reference_layout()
            .run_ok("status")
            .stdout
            .contains('?')
    );
}
