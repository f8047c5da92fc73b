//! The problem codes. `docs/reference/problem-codes.md` is generated from this file.

use serde::{Deserialize, Serialize};

/// What a problem is about, for programs to match on. A code is stored and sent by its name, so none may be renamed or
/// removed. They are grouped by their usual kind, and the first of each group names its section in the docs.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[cfg_attr(test, derive(strum::EnumIter, strum::EnumMessage, strum::EnumProperty))]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[allow(
    rustdoc::broken_intra_doc_links,
    reason = "the links are those of the generated page"
)]
pub enum ProblemCode {
    /// The command line is wrong.
    #[cfg_attr(test, strum(props(section = "Invalid")))]
    Usage,
    /// A config file cannot be read.
    ConfigUnreadable,
    /// A file is not valid TOML or YAML.
    Syntax,
    /// A table has a key that does not exist.
    UnknownKey,
    /// A key that is required is absent.
    MissingKey,
    /// A value is wrong.
    BadValue,
    /// Keys exclude one another, or something is given twice.
    Conflict,
    /// An input is beyond a [limit](limits.md).
    Limit,
    /// Two equal definitions select one GPU.
    AmbiguousDefinition,
    /// A pool and something else select one GPU.
    PoolConflict,
    /// There is no GPU at the address. It is `failed` if one is on record there, except in `validate`, and a warning
    /// for `unmanaged = true`.
    GpuMissing,
    /// The GPU has no such vGPU type.
    UnknownType,
    /// The GPU has no such MIG profile.
    UnknownProfile,
    /// The GPU has no type of that series.
    UnknownSeries,
    /// The GPU has no such VF.
    NoSuchVf,
    /// The card or its driver makes no vGPUs.
    NoVgpuSupport,
    /// The card has no SR-IOV.
    NoSriov,
    /// The card or its pool gives no MIG instances.
    NoMig,
    /// The card, the driver or vgpuctl lacks the feature.
    Unsupported,
    /// The GPU cannot run CUDA, which a [share](containers.md) needs.
    NoCuda,
    /// The GPU or the host lacks MPS.
    NoMps,
    /// MIG would round a share of far less up to a whole GPU.
    RoundsUp,
    /// An [idempotency key](api.md#repeating-a-call) has been used for another call.
    KeyReused,
    /// `state backup` writes only a new file.
    FileExists,
    /// `state restore` reads only a whole backup.
    BadBackup,
    /// The layout has no room; the remedy says what has.
    DoesNotFit,
    /// The vGPU types disagree with one another or with `mig_devices` about MIG.
    MigMismatch,
    /// Another GPU's vGPU has that UUID.
    UuidTaken,
    /// `reset`, `cordon` or `--remove-devices` names a GPU with no record.
    NotManaged,
    /// `hostdev` finds no such device.
    NoSuchVgpu,
    /// A GPU's layout cannot be carried over. A warning for anything less.
    NotImported,
    /// `adopt` would disable the units of a GPU, or for a guest, that vgpuctl has no layout for.
    NoSuccessor,
    /// Another program makes vGPUs on a GPU whose definition lacks `prepare_only`. An error only if `adopt` would write that definition.
    MadeOnDemand,
    /// `selftest` finds that the driver does not behave as the simulator assumes.
    AssumptionBroken,
    /// `adopt --undo` is run on a host that was not adopted.
    NotAdopted,
    /// `apply --config` differs from the running daemon's config.
    OtherConfig,
    /// A job is for a GPU that the config selects.
    DefinedInConfig,
    /// The config has a mistake, so no job is taken and the pools stand still.
    ConfigInvalid,
    /// There is no such pool.
    NoPool,
    /// There is no such template, route or source of claims, or no such partition, request or share of yours.
    NotFound,
    /// Something of that name exists already.
    NameTaken,
    /// It would not fit even in an empty pool.
    NeverFits,
    /// It is beyond the [quota](pools.md#users-and-quotas).
    OverQuota,
    /// Nova [cannot offer these types together](nova.md#what-nova-cannot-do).
    NovaMixedTypes,
    /// Nova [cannot be told of the layout](nova.md#what-nova-cannot-do).
    NovaUnsupported,
    /// A file named in `[nova]` exists, and vgpuctl did not write it.
    NovaFileForeign,
    /// `clouds.yaml` or an `OS_*` variable has a mistake.
    CloudConfig,
    /// The simulator refused a command.
    Sim,
    /// An HTTP request is malformed.
    BadRequest,
    /// The route has no such method.
    BadMethod,
    /// A request over TCP is from no known client.
    Unauthorized,
    /// Too many jobs are unfinished.
    #[cfg_attr(test, strum(props(section = "Blocked")))]
    TooManyJobs,
    /// The change needs a device that a running guest, process or container has.
    DeviceHeld,
    /// A GPU that is being drained still has users, may have some, or may get more from Nova.
    NotDrained,
    /// The change needs a device that a stopped guest names.
    DeviceClaimed,
    /// The change needs a device that has not been idle for `[daemon] settle`.
    DeviceSettling,
    /// Rewriting Nova's files would change the class of a guest's vGPU.
    NovaClassInUse,
    /// Rewriting them would take a GPU that is not managed from Nova. A warning if no guest is on it, or after
    /// `unmanage`.
    NovaDropsGpu,
    /// Part of the last applied layout has no room beside busy devices. It is `failed` if the driver no longer offers
    /// the type.
    NotRestored,
    /// `pause` is in force.
    #[cfg_attr(test, strum(props(section = "Failed")))]
    Paused,
    /// Permission was denied. A warning when only reading.
    NeedsRoot,
    /// The `nvidia` module is absent.
    DriverNotLoaded,
    /// Another driver has the GPU.
    WrongDriver,
    /// The driver offers no types, or `nvidia-vgpu-mgr` is not running.
    DriverNotReady,
    /// NVML cannot be loaded, or does not answer.
    NvmlUnavailable,
    /// A `match` on `model` cannot be decided without the driver. A warning if another driver has the GPU.
    ModelUnknown,
    /// The driver refused a change.
    DriverRefused,
    /// The driver refused a read.
    ReadFailed,
    /// A change was accepted, but does not show or does not last.
    NoEffect,
    /// `sriov-manage` is absent.
    SriovManageMissing,
    /// `sriov-manage` left the wrong number of VFs.
    SriovFailed,
    /// The VFs have not become usable.
    VfsNotReady,
    /// A program, `nvidia_drm` or Fabric Manager has the GPU open, which prevents a reset or a VF, mode or driver
    /// change.
    GpuInUse,
    /// One of `stop_units` did not stop or start.
    UnitFailed,
    /// The new MIG mode [is pending](driver.md#mig-mode-that-stays-pending) until a reboot, or until
    /// `nvidia_drm` is unloaded.
    ResetRequired,
    /// The GPU has no IOMMU group, which passthrough needs.
    NoIommu,
    /// The `vfio-pci` module cannot be loaded.
    NoVfioPci,
    /// Passthrough would destroy VFs.
    HasVfs,
    /// A holder cannot be ruled out, as a VFIO group cannot be opened.
    GuardFailed,
    /// Something else made a vGPU after the plan was made, or took a GPU from a job.
    ChangedMeanwhile,
    /// The GPU missed a deadline.
    GpuHung,
    /// The GPU would have to wait for one that hangs.
    BehindHungGpu,
    /// The GPU [needs a reset or a reboot](health.md). A warning if it is not managed, though it fails `status
    /// --check`.
    GpuFailed,
    /// `nvidia-smi -r` failed, or missed its deadline.
    ResetFailed,
    /// The worker process died or could not start.
    WorkerFailed,
    /// A different model is at a recorded address.
    CardChanged,
    /// A stored file has no copy that can be read. A job's damaged definition is `invalid`.
    StateCorrupt,
    /// A directory of stored files cannot be read.
    StateUnreadable,
    /// A file cannot be written.
    WriteFailed,
    /// A stored file is [damaged](state.md#damage), and not repaired yet.
    StateDamaged,
    /// A partition keeps a device whose owner is not known.
    StateRecovered,
    /// A pool has partitions in error.
    PartitionFailed,
    /// A pool has shares in error.
    ShareFailed,
    /// The daemon is overloaded, and has changed nothing.
    Busy,
    /// A daemon runs already.
    DaemonRunning,
    /// The verb needs the daemon, and none runs.
    DaemonAbsent,
    /// The daemon could not run, or gave no answer.
    DaemonFailed,
    /// The daemon does not give this user [the role](api.md#who-may-do-what), or the pool.
    Forbidden,
    /// The host cannot use its [cluster's](cluster.md#faults) store, or no leader answers.
    ClusterUnavailable,
    /// The [Kubernetes driver](kubernetes.md) cannot use the API server, or the kubelet.
    KubernetesUnavailable,
    /// A GPU, or one of its pool's `types`, is [not offered](kubernetes.md#what-is-offered) to Kubernetes. A warning.
    NotOffered,
    /// KubeVirt [would remove](kubernetes.md#kubevirt) the mdevs of claims. A warning.
    KubevirtManagesMdevs,
    /// A host of the cluster has stopped reporting. It is also a warning.
    HostSilent,
    /// A partition, a booking or an extension would delay a request that waits.
    ReservedForQueue,
    /// The pool has no room now.
    NoRoom,
    /// One of the pools' [limits](limits.md#pools) is reached.
    TooMany,
    /// The partition, share or request is in no state for that.
    WrongState,
    /// A new request ended without its devices.
    RequestEnded,
    /// A `request wait` or a `drain --wait` has reached its `--timeout`.
    WaitTimedOut,
    /// A [booking's](requests.md#booking-ahead) time has passed, and it has not started.
    BookingMissed,
    /// A pool's `start` failed, or missed its deadline. It is a warning if the request names no guest.
    StartFailed,
    /// Another request is to have that guest at the same time.
    GuestBusy,
    /// A partition's device has vanished.
    DeviceVanished,
    /// One of a pool's `fatal_xids` has struck a device.
    FatalXid,
    /// A partition's device is [in quarantine](pools.md#healing).
    Quarantined,
    /// A partition's GPU has left the pools.
    NotInPool,
    /// No container can start with a share, as [MPS](containers.md#mps) does not run.
    MpsDown,
    /// No container can start with a share, as a node in `/dev` is missing.
    NoDeviceNode,
    /// `share run` cannot start its command.
    RunFailed,
    /// A listener, certificate or token of `[api]` cannot be used.
    ApiFailed,
    /// A database [cannot be used](state.md#a-full-or-read-only-disk).
    DatabaseFailed,
    /// `top` cannot use its terminal.
    TerminalFailed,
    /// `on_change` failed, or missed its deadline.
    OnChangeFailed,
    /// Nova's config is absent, unreadable, or beyond a [limit](limits.md#nova).
    NovaConfUnreadable,
    /// Keystone or Placement gives no answer.
    CloudUnreachable,
    /// Keystone or Placement answers 401.
    CloudUnauthorized,
    /// Keystone or Placement answers 403.
    CloudForbidden,
    /// Keystone or Placement answers with something else than was asked for.
    CloudBadReply,
    /// The daemon's first run is not over.
    Starting,
    /// Nova's config has a mistake that stops nova-compute.
    #[cfg_attr(test, strum(props(section = "Difference")))]
    NovaConfInvalid,
    /// Nova is not told of a vGPU.
    NovaConfUnlisted,
    /// Nova is told another type for a vGPU.
    NovaConfType,
    /// Nova is told another class for a vGPU.
    NovaConfClass,
    /// Nova is told of a parent that has no vGPU, or is cordoned. A warning, if there is no such device.
    NovaConfExtra,
    /// `max_instances` is below what the host offers.
    NovaConfTotal,
    /// A setting that vendor VFIO needs is missing or wrong.
    NovaConfPci,
    /// libvirt or QEMU is too old for [vendor VFIO](nova.md#vendor-vfio).
    LibvirtTooOld,
    /// An mdev is defined and absent.
    NovaInactiveMdev,
    /// The hypervisor's provider is not in Placement.
    PlacementNoNode,
    /// A vGPU's provider is not in Placement.
    PlacementMissing,
    /// A provider stands for no vGPU. Those of devices that vgpuctl does not manage are passed over.
    PlacementStale,
    /// A provider's total is not as in `inventory`.
    PlacementTotal,
    /// A provider's class is not as in `inventory`.
    PlacementClass,
    /// A provider lacks its trait, or has that of another type.
    PlacementTraits,
    /// A provider has more allocations than there are vGPUs.
    PlacementUnbacked,
    /// A line of a Proxmox mapping [differs from its device](proxmox.md#checking).
    MappingStale,
    /// A Proxmox VM cannot get its devices, alone or beside those that start before it at boot.
    VmCannotStart,
    /// The config asks nothing of a managed GPU [any longer](commands.md#gpu-states).
    #[cfg_attr(test, strum(props(section = "Warning")))]
    Orphaned,
    /// The next boot will give VFs other [IOMMU groups](proxmox.md#iommu-groups) than they have now.
    GroupsWillChange,
    /// Later steps can be planned only after a MIG mode or driver change.
    PlanIncomplete,
    /// A running `apply` kept this reader from NVML, so MIG instances and modes come from the record.
    DriverBusy,
    /// A guest's file cannot be read, so [some claims are not known](claims.md#when-claims-are-not-known).
    DomainsUnreadable,
    /// A directory of guests is absent or not mounted.
    ClaimSourceMissing,
    /// A change takes a device that [a snapshot](claims.md#snapshots) names.
    SnapshotAffected,
    /// A snapshot cannot be read.
    SnapshotsUnreadable,
    /// The GPU [is degraded](health.md).
    GpuDegraded,
    /// A `model` selects no GPU, though a card's name has all its words.
    MatchSelectsNothing,
    /// A pool or `[api]` names a user or group that the host does not know.
    UnknownAccount,
    /// One of `domain_dirs` does not exist.
    DomainDirMissing,
    /// A directory has left `domain_dirs`.
    DomainDirDropped,
    /// A guest names an mdev that does not exist, or a VF that has no vGPU.
    GuestDeviceMissing,
    /// The daemon does not make this change by itself.
    AwaitsApply,
    /// A change waits, because its GPU [has failed](health.md#what-is-withdrawn).
    AwaitsCure,
    /// The GPU has [moved between mdevs and vendor VFIO](daemon.md#a-change-of-interface).
    InterfaceChanged,
    /// A file in `/etc/mdevctl.d` cannot be read.
    MdevctlUnreadable,
    /// `uuid` is set under vendor VFIO.
    UuidUnused,
    /// The config has a mistake, so the daemon keeps its last good `[api]`.
    ApiUnchanged,
    /// Every user may read a token or key of `[api]`.
    SecretExposed,
    /// A pool's GPU keeps a vGPU that no partition has.
    PoolStranger,
    /// A pool's `notify` failed, or missed its deadline.
    NotifyFailed,
    /// A pool's `stop` failed, or missed its deadline.
    StopFailed,
    /// A container runs CUDA [past MPS](containers.md#containers-that-escape-their-limits).
    MpsBypassed,
    /// A container runs CUDA [past vgpuctl's library](containers.md#the-watchdog).
    LibraryBypassed,
    /// A share's containers use more GPU memory than it has, and [the watchdog](containers.md#the-watchdog) does not stop them.
    ShareOverLimit,
    /// [The watchdog](containers.md#the-watchdog) has frozen a container.
    ContainerFrozen,
    /// A share [waits for room](containers.md#waiting-for-room).
    ShareQueued,
    /// A queued request has moved into its [cluster's](cluster.md#joining) queue, under a new id.
    RequestMoved,
    /// The hosts of a [cluster's pool](cluster.md#one-pool) give it different limits.
    PoolsDiffer,
    /// A request is too far back in [its cluster's queue](cluster.md#one-pool) for an estimate.
    NotEstimated,
    /// A [booking](requests.md#booking-ahead) has lost its room, and there is no other for its time.
    BookingAtRisk,
    /// Several containers have one share under MPS.
    ShareReused,
    /// The hook could not cap a container's cgroup.
    NoMemoryCap,
    /// A container runs CUDA on a GPU or MIG instance that is not its share's.
    ShareStrayed,
    /// A share is under MPS because its GPU refused MIG mode.
    MigUnavailable,
    /// The hook could not update a container's `ld.so.cache`.
    NoLoaderCache,
    /// [One NVML call fails](driver.md#when-one-nvml-call-fails), and the GPU is served without it.
    NvmlIncomplete,
    /// A guest keeps a device beyond its time.
    HoldOverdue,
    /// A container keeps a share beyond its time.
    ShareOverdue,
    /// A request waits, and anything else is refused, while its owner keeps something beyond its time.
    OwnerOverdue,
    /// A request's owner is not among the pool's `evictors`.
    MayNotEvict,
    /// A stored file has been repaired from a copy.
    StateRepaired,
    /// A stored file's copy cannot be written.
    CopyFailed,
    /// The [xGPU tree](xgpu.md#the-xgpu-tree) cannot be mounted, so it is plain files that cannot be written.
    XgpuTreeReadOnly,
    /// A new `max_inst` waits until the GPU has no share.
    MaxInstHeld,
    /// `/dev/kmsg` cannot be read, so new Xids are missed.
    XidsUnread,
    /// Recorded vGPUs are absent, and left out of the Nova output. It fails `nova config` and `nova provider-config`,
    /// and is a difference in `nova check`.
    VgpusAbsent,
    /// An mdev is absent, so its mdevctl definition was [moved to where Nova does not read it](nova.md#at-boot).
    DefinitionSetAside,
    /// `--planned` has to guess at the interface of a GPU that has never had VFs.
    InterfaceAssumed,
    /// Nova will make more vGPUs on this card than the definition has.
    NovaOverfills,
    /// A flavor requires a trait, and `[nova]` keeps no `provider.yaml`.
    NovaNeedsTraits,
    /// Releases before 29 would read Nova's config differently, and no release is named.
    NovaReleaseMatters,
    /// `on_change` has not succeeded since the last change.
    OnChangeDue,
    /// Vendor VFIO devices were made after nova-compute had started.
    NovaRestartNeeded,
    /// A failed GPU's free mdevs have left Nova's config, and their providers are still to be deleted.
    NovaProvidersLeft,
    /// After `uncordon` of a VF, its whole GPU is still cordoned.
    StillCordoned,
    /// `adopt` takes on a GPU that Nova may have been filling as needed.
    LayoutPartial,
    /// `adopt` leaves a script of yours alone.
    RivalOwner,
    /// `adopt` stopped before it disabled the earlier owners.
    AdoptionUnfinished,
    /// `adopt --undo` hands back a vGPU that the earlier owners do not know.
    LayoutChanged,
    /// The config still selects a GPU after `unmanage`.
    StillSelected,
    /// `unmanage` has renamed a corrupt record.
    StateSetAside,
    /// `snapshot` could not copy a file.
    SnapshotIncomplete,
    /// A later release of vgpuctl has sent or stored a code that this one does not know.
    #[serde(other)]
    Unknown,
}

impl ProblemCode {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use strum::{EnumMessage, EnumProperty, IntoEnumIterator};

    use super::*;

    const INTRODUCTION: &str = "# Problem codes

<!-- Generated from crates/core/src/model/code.rs. -->

Match on `code`, not on the wording. Each is under its usual kind, but `kind` decides the
[exit status](commands.md#exit-status): a failure becomes a warning on an unmanaged GPU, for example, or when a retry
succeeded. The differences are those of [`nova check`](nova-check.md).
";

    #[test]
    fn the_page_in_the_docs_is_current() {
        let mut page = INTRODUCTION.to_owned();
        for code in ProblemCode::iter() {
            if let Some(section) = code.get_str("section") {
                page += &format!("\n## {section}\n\n| Code | Cause |\n|---|---|\n");
            }
            let cause = code
                .get_documentation()
                .unwrap()
                .trim()
                .trim_end_matches('.')
                .replace('\n', " ");
            page += &format!("| `{}` | {cause} |\n", code.name());
        }
        let path = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../docs/reference/problem-codes.md"
        );
        if std::env::var_os("VGPUCTL_TEST_REWRITE").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "run this test with VGPUCTL_TEST_REWRITE=1"
        );
    }

    #[test]
    fn a_code_is_stored_under_the_name_that_is_shown() {
        for code in ProblemCode::iter() {
            assert_eq!(serde_json::to_value(code).unwrap(), code.name());
        }
        assert_eq!(
            serde_json::from_str::<ProblemCode>(r#""of-a-later-release""#).unwrap(),
            ProblemCode::Unknown
        );
    }
}
