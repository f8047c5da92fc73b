//! The hook that updates a container's loader cache. glibc's own `ldconfig` reads what it writes.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::harness::{BINARY, CommandOutput, TestHost, run};

const COMPAT_DIR: &str = "/usr/local/cuda/compat";

fn container_bundle() -> TestHost {
    let bundle = TestHost::empty("--root");
    bundle.write(
        "config.json",
        json!({"root": {"path": "rootfs"}}).to_string(),
    );
    bundle.write("state.json", json!({"bundle": bundle.path("")}).to_string());
    fs::create_dir_all(bundle.path("rootfs/etc/ld.so.conf.d")).unwrap();
    bundle
}

fn run_hook(bundle: &TestHost, driver: &str) -> CommandOutput {
    let mut hook = bundle.program(BINARY);
    hook.args([
        "share",
        "__update-loader-cache",
        driver,
        "libcuda.so.1",
        "libnvidia-ml.so.1",
    ]);
    run(hook.stdin(fs::File::open(bundle.path("state.json")).unwrap())).exits(0)
}

/// Gives the lines of `ldconfig -p` that name a library.
fn cached_libraries(bundle: &TestHost) -> Vec<String> {
    let mut ldconfig = bundle.program("/sbin/ldconfig");
    let printed = run(ldconfig
        .args(["-p", "-C"])
        .arg(bundle.path("rootfs/etc/ld.so.cache")))
    .exits(0);
    printed
        .stdout
        .lines()
        .filter(|line| line.contains(" => "))
        .map(|line| line.trim().to_owned())
        .collect()
}

fn cached_paths_of(bundle: &TestHost, name: &str) -> Vec<String> {
    let lines = cached_libraries(bundle)
        .into_iter()
        .filter(|line| line.starts_with(&format!("{name} (libc6,")));
    lines
        .map(|line| line.split(" => ").nth(1).unwrap().to_owned())
        .collect()
}

#[test]
fn the_driver_joins_the_image_s_own_libraries_once_however_often_the_container_starts() {
    let bundle = container_bundle();
    // The image has this machine's libraries, and one for newer processors.
    let memory_maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = memory_maps
        .split_whitespace()
        .find(|word| word.ends_with("/libc.so.6"))
        .unwrap();
    bundle.write(
        "lib/glibc-hwcaps/x86-64-v3/libc.so.6",
        fs::read(libc).unwrap(),
    );
    let mut ldconfig = bundle.program("/sbin/ldconfig");
    ldconfig
        .args(["-X", "-i", "-C"])
        .arg(bundle.path("rootfs/etc/ld.so.cache"))
        .arg(bundle.path("lib"));
    run(&mut ldconfig).exits(0);
    let is_other = |line: &String| {
        !line.starts_with("libcuda.so.1 ") && !line.starts_with("libnvidia-ml.so.1 ")
    };
    let other_libraries = || {
        cached_libraries(&bundle)
            .into_iter()
            .filter(is_other)
            .collect::<Vec<_>>()
    };
    let before = other_libraries();
    assert!(
        before
            .iter()
            .any(|line| line.contains("hwcap: \"x86-64-v3\"")),
        "{before:?}"
    );

    for _start in 0..2 {
        assert_eq!(run_hook(&bundle, "580.65.05").stderr, "");
        assert_eq!(
            cached_paths_of(&bundle, "libcuda.so.1"),
            ["/usr/lib64/libcuda.so.1"]
        );
        assert_eq!(
            cached_paths_of(&bundle, "libnvidia-ml.so.1"),
            ["/usr/lib64/libnvidia-ml.so.1"]
        );
        assert_eq!(other_libraries(), before);
    }
}

#[test]
fn the_image_s_libcuda_is_preferred_only_if_it_is_newer_and_works_on_the_host_s_branch() {
    let bundle = container_bundle();
    let dir = "rootfs/usr/local/cuda-12.9/compat";
    bundle.write(&format!("{dir}/libcuda.so.1"), "");
    symlink("/usr/local/cuda-12.9", bundle.path("rootfs/usr/local/cuda")).unwrap();
    let library_with_branch_note =
        "\x7fELF\0NVIDIA Corporation\0\0{\"format\":1,\"driver\":[535,570,575]}\0";
    for (library, driver, is_preferred) in [
        (library_with_branch_note, "535.161.05", true),
        (library_with_branch_note, "550.163.02", false),
        (library_with_branch_note, "575.51.03", true),
        (library_with_branch_note, "575.64", false),
        ("\x7fELF", "550.163.02", true),
        ("\x7fELF", "575.51.03", false),
    ] {
        bundle.write(&format!("{dir}/libcuda.so.575.57.08"), library);
        run_hook(&bundle, driver);
        let expected = if is_preferred {
            COMPAT_DIR
        } else {
            "/usr/lib64"
        };
        assert_eq!(
            cached_paths_of(&bundle, "libcuda.so.1"),
            [format!("{expected}/libcuda.so.1")],
            "{driver}"
        );
        assert_eq!(
            cached_paths_of(&bundle, "libnvidia-ml.so.1"),
            ["/usr/lib64/libnvidia-ml.so.1"]
        );
        assert_eq!(
            bundle
                .path("rootfs/etc/ld.so.conf.d/00-vgpuctl-compat.conf")
                .exists(),
            is_preferred
        );
    }
}

#[test]
fn no_link_in_an_image_leads_the_hook_out_of_it_and_no_image_makes_it_fail() {
    for link in ["rootfs/etc", "rootfs/etc/ld.so.cache"] {
        let bundle = container_bundle();
        bundle.write("outside/ld.so.cache", fs::read("/etc/ld.so.cache").unwrap());
        let target = bundle.path(&link.replace("rootfs/etc", "outside"));
        if link == "rootfs/etc" {
            fs::remove_dir_all(bundle.path(link)).unwrap();
        }
        symlink(target, bundle.path(link)).unwrap();
        run_hook(&bundle, "580.65.05");
        assert!(
            fs::read(bundle.path("outside/ld.so.cache")).unwrap()
                == fs::read("/etc/ld.so.cache").unwrap()
        );
    }
    let bundle = container_bundle();
    bundle.write("rootfs/etc/ld.so.cache", "not a cache");
    run_hook(&bundle, "580.65.05").stderr_has("in no format of glibc's");
    assert_eq!(
        fs::read(bundle.path("rootfs/etc/ld.so.cache")).unwrap(),
        b"not a cache"
    );
    fs::remove_file(bundle.path("rootfs/etc/ld.so.cache")).unwrap();
    nix::unistd::mkfifo(
        &bundle.path("rootfs/etc/ld.so.cache"),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    run_hook(&bundle, "580.65.05").stderr_has("not a regular file");
}
