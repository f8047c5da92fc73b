//! A kernel that gives the input's answers in the place of some of the simulator's.
//!
//! The first line chooses the host. Each other is `KIND END ANSWER`, and holds for the paths that end in `END`:
//!
//! | `KIND` | `ANSWER` is |
//! |---|---|
//! | `read` | The file's text, with `\n` and `\0` for those bytes |
//! | `link` | The link's target |
//! | `list` | The directory's entries, between spaces |
//! | `more` | Entries beside its own |
//! | `fail` | An errno for any call |

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use vgpuctl::cli::rehearsal::Verb;
use vgpuctl_host::Kernel;
use vgpuctl_import::from_host;
use vgpuctl_nova::NovaConfSources;
use vgpuctl_sim::Sim;

use crate::documents::check_draft;
use crate::lab::{CONFIG, Lab, Scratch, Site, show_problems};
use crate::must;

/// Each is tried on every call.
const MAX_LIES: usize = 16;
const KINDS: [&str; 5] = ["read", "link", "list", "more", "fail"];

struct Lie {
    kind: &'static str,
    end: String,
    answer: String,
}

struct Liar {
    truth: Sim,
    lies: Vec<Lie>,
    has_lied: AtomicBool,
}

impl Liar {
    fn lie(&self, kind: &str, path: &str) -> io::Result<Option<&str>> {
        let is_meant =
            |lie: &&Lie| (lie.kind == kind || lie.kind == "fail") && path.ends_with(&lie.end);
        let Some(lie) = self.lies.iter().find(is_meant) else {
            return Ok(None);
        };
        self.has_lied.store(true, Ordering::Relaxed);
        match lie.kind {
            "fail" => Err(io::Error::from_raw_os_error(
                lie.answer.parse().unwrap_or(nix::libc::EIO),
            )),
            _ => Ok(Some(&lie.answer)),
        }
    }
}

impl Kernel for Liar {
    fn read(&self, path: &str) -> io::Result<String> {
        self.lie("read", path)?
            .map_or_else(|| self.truth.read(path), |text| Ok(text.to_owned()))
    }

    fn read_log(&self, visit: &mut dyn FnMut(&str)) -> io::Result<()> {
        self.lie("read", "/dev/kmsg")?
            .unwrap_or_default()
            .lines()
            .for_each(visit);
        Ok(())
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        self.lie("fail", path)
            .and_then(|_| self.truth.write(path, text))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let names = |text: &str| text.split(' ').map(str::to_owned).collect::<Vec<_>>();
        let mut all = self
            .lie("list", path)?
            .map_or_else(|| self.truth.list(path), |text| Ok(names(text)))?;
        all.extend(self.lie("more", path)?.into_iter().flat_map(names));
        // No directory has such an entry, or has one twice.
        all.retain(|name| !matches!(name.as_str(), "" | "." | "..") && !name.contains(['/', '\0']));
        all.sort();
        all.dedup();
        Ok(all)
    }

    fn read_link(&self, path: &str) -> io::Result<String> {
        self.lie("link", path)?
            .map_or_else(|| self.truth.read_link(path), |text| Ok(text.to_owned()))
    }

    fn device_numbers(&self, path: &str) -> io::Result<(u32, u32)> {
        self.truth.device_numbers(path)
    }

    fn exists(&self, path: &str) -> bool {
        self.lie("fail", path).is_ok() && self.truth.exists(path)
    }

    fn open_group(&self, path: &str) -> io::Result<Box<dyn Send>> {
        self.lie("fail", path)
            .and_then(|_| self.truth.open_group(path))
    }

    fn now(&self) -> Duration {
        self.truth.now()
    }

    fn pause(&self, duration: Duration) {
        // Waiting for what a lie keeps from happening would otherwise take most of the time.
        self.truth.pause(duration.max(Duration::from_secs(5)));
    }
}

fn parse(line: &str) -> Option<Lie> {
    let mut words = line.splitn(3, ' ');
    let (kind, end, answer) = (words.next()?, words.next()?, words.next()?);
    Some(Lie {
        kind: KINDS.into_iter().find(|known| *known == kind)?,
        end: end.to_owned(),
        answer: answer.replace("\\n", "\n").replace("\\0", "\0"),
    })
}

/// Says whether any of the input's answers was asked for.
pub fn sysfs_text(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (choice, rest) = text.split_once('\n').unwrap_or_default();
    let lies: Vec<Lie> = rest.lines().filter_map(parse).take(MAX_LIES).collect();
    if lies.is_empty() {
        return false;
    }
    let sites = [("mig", Site::Mig), ("vfio", Site::Vfio)];
    let mut lab = Lab::at(
        sites
            .into_iter()
            .find(|(word, _)| choice.contains(word))
            .map_or(Site::NoVfs, |(_, site)| site),
    );
    // Without NVML, the types come from sysfs as well.
    must(
        lab.sim
            .change(|state| state.nvml_broken = choice.contains("blind")),
    );
    if choice.contains("new") {
        must(std::fs::remove_dir_all(
            lab.host.root.path("/var/lib/vgpuctl"),
        ));
        lab.put(
            CONFIG,
            "[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 4",
        );
    }
    let liar = Arc::new(Liar {
        truth: lab.sim.clone(),
        lies,
        has_lied: AtomicBool::new(false),
    });
    lab.host.kernel = liar.clone();
    let verbs = [
        ("types", Verb::Types),
        ("doctor", Verb::Doctor),
        ("plan", Verb::Plan),
        ("nova", Verb::NovaConfig),
    ];
    if choice.contains("apply") {
        lab.apply_unjudged();
    } else if choice.contains("import") {
        check_draft(&from_host(&lab.host, lab.look().gpus.iter()));
    } else if choice.contains("snapshot") {
        snapshot(&lab);
    } else {
        lab.show(
            verbs
                .into_iter()
                .find(|(word, _)| choice.contains(word))
                .map_or(Verb::Status, |(_, verb)| verb),
        );
        NovaConfSources::of_host(&lab.host);
    }
    liar.has_lied.load(Ordering::Relaxed)
}

/// One that was taken opens.
fn snapshot(lab: &Lab) {
    let (report, copy) = (lab.look(), Scratch::new());
    let gpus: Vec<_> = report
        .gpus
        .iter()
        .filter_map(|found| found.observed.gpu.clone())
        .collect();
    match vgpuctl_sim::snapshot(&lab.host, &gpus, &report.observed.usage, copy.0.dir()) {
        Ok(_) => _ = must(Sim::open(copy.0.dir())),
        Err(problem) => _ = show_problems([problem]),
    }
}
