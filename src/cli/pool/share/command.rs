//! Reads xGPU's variables from a `docker run`, and gives that command a share's device instead.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::files;

use super::{Terms, parse_mebibytes, parse_priority};

const VARIABLES: [&str; 5] = [
    "GPU_IDX",
    "GPU_CONTAINER_MEM",
    "GPU_CONTAINER_QUOTA_PERCENT",
    "GPU_POLICY",
    "GPU_CONTAINER_PRIORITY",
];
/// The options of Docker's, Podman's and nerdctl's `run` that take no value. The image is the first word that is
/// neither an option nor a value.
const SHORT_SWITCHES: &str = "ditPq";
const SWITCHES: &str = "detach disable-content-trust env-host help http-proxy init insecure-registry interactive \
    no-healthcheck no-hostname no-hosts oom-kill-disable passwd privileged publish-all quiet read-only read-only-tmpfs \
    replace rm rmi rootfs sig-proxy tls-verify tty unsetenv-all use-api-socket";
const MAX_ENV_FILE_BYTES: u64 = 1 << 20;

pub struct Command {
    /// Up to and with `run`, and all after it.
    head: Vec<OsString>,
    tail: Vec<OsString>,
    variables: BTreeMap<String, String>,
    /// The option that gives the container a `/dev/shm` of its choice.
    own_shm: Option<String>,
}

fn usage(message: impl Into<String>, remedy: impl Into<String>) -> Problem {
    Problem::invalid(ProblemCode::Usage, message, remedy)
}

fn whole_gpus(option: &str) -> Problem {
    usage(
        format!("{option} would give the container GPUs beyond its share"),
        "leave it out; GPU_IDX names a GPU",
    )
}

fn is_at_shm(mount: &str) -> bool {
    let parts: Vec<&str> = mount
        .split([':', ','])
        .map(|part| part.trim_end_matches('/'))
        .collect();
    let is_named = |part: &&str| {
        matches!(
            part.split_once('='),
            Some(("target" | "destination" | "dst", "/dev/shm"))
        )
    };
    parts.iter().any(is_named)
        || parts.iter().take(2).rfind(|part| part.starts_with('/')) == Some(&"/dev/shm")
}

/// An option that takes a value: its name, and the value if that is in the same word.
fn valued(word: &str) -> Option<(&str, Option<&str>)> {
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) = long
            .split_once('=')
            .map_or((long, None), |(name, value)| (name, Some(value)));
        return SWITCHES
            .split_whitespace()
            .all(|switch| switch != name)
            .then_some((name, value));
    }
    let rest = word
        .get(1..)?
        .trim_start_matches(|c| SHORT_SWITCHES.contains(c));
    let (name, value) = rest.split_at_checked(1).filter(|(name, _)| *name != "=")?;
    Some((
        name,
        Some(value)
            .filter(|own| !own.is_empty())
            .map(|own| own.strip_prefix('=').unwrap_or(own)),
    ))
}

impl Command {
    /// A variable that the command does not set, or only names, is taken from the `environment`.
    pub fn parse(
        mut head: Vec<OsString>,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Problem> {
        let verb = head.iter().skip(1).position(|word| word == "run");
        let verb = verb.ok_or_else(|| {
            usage(
                "the command has no `run`",
                "write one such as `docker run … IMAGE`",
            )
        })?;
        let mut words = head.split_off(verb + 2).into_iter().peekable();
        let (mut tail, mut in_files, mut on_line) = (Vec::new(), Vec::new(), Vec::new());
        let mut own_shm = None;
        let is_option = |word: &OsString| word.as_encoded_bytes().starts_with(b"-") && word != "--";
        while let Some(word) = words.next_if(is_option) {
            let text = word.to_string_lossy().into_owned();
            if matches!(&*text, "--privileged" | "--privileged=true") {
                return Err(whole_gpus(&text));
            }
            let Some((name, attached)) = valued(&text) else {
                tail.push(word);
                continue;
            };
            let next = words.next_if(|next| {
                attached.is_none()
                    && (name.len() == 1 || !next.as_encoded_bytes().starts_with(b"--"))
            });
            let value = attached
                .map(str::to_owned)
                .or_else(|| Some(next.as_ref()?.to_string_lossy().into_owned()));
            match (name, value.unwrap_or_default()) {
                ("runtime", runtime) if runtime == "nvidia" => continue,
                ("gpus", _) => return Err(whole_gpus("--gpus")),
                ("device", own)
                    if own.starts_with("nvidia.com/") || own.starts_with("/dev/nvidia") =>
                {
                    return Err(whole_gpus(&format!("--device {own}")));
                }
                ("ipc", mode) if !matches!(&*mode, "private" | "shareable") => {
                    own_shm = Some(format!("--ipc={mode}"))
                }
                ("v" | "volume" | "mount" | "tmpfs", own) if is_at_shm(&own) => own_shm = Some(own),
                ("e" | "env", setting) => on_line.push(setting),
                ("env-file", path) => in_files.extend(settings_in(Path::new(&path))?),
                _ => {}
            }
            tail.extend([word].into_iter().chain(next));
        }
        tail.extend(words);
        let inherited = VARIABLES.map(str::to_owned);
        let split = |setting: &String| match setting.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((setting.clone(), environment(setting)?)),
        };
        let variables = inherited
            .iter()
            .chain(&in_files)
            .chain(&on_line)
            .filter_map(split)
            .collect();
        Ok(Self {
            head,
            tail,
            variables,
            own_shm,
        })
    }

    fn variable<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Problem> {
        let Some(text) = self
            .variables
            .get(name)
            .map(|text| text.trim())
            .filter(|text| !text.is_empty())
        else {
            return Ok(None);
        };
        let several = || "a share is on one GPU; give one value".to_owned();
        let parsed = if text.contains([',', ';']) {
            Err(several())
        } else {
            parse(text)
        };
        parsed.map(Some).map_err(|remedy| {
            Problem::invalid(ProblemCode::BadValue, format!("{name} is {text:?}"), remedy)
        })
    }

    pub fn terms(&self) -> Result<Terms, Problem> {
        let [index, memory, percent, policy, priority] = VARIABLES;
        let number = |text: &str| {
            text.parse::<u32>()
                .map_err(|_| "write a whole number".to_owned())
        };
        let unset = || {
            usage(
                format!("{memory} is not set"),
                format!("add `-e {memory}=5120`, which is in MiB"),
            )
        };
        Ok(Terms {
            gpu: self.variable(index, number)?.map(|index| index.to_string()),
            memory: self
                .variable(memory, parse_xgpu_memory)?
                .ok_or_else(unset)?,
            percent: self
                .variable(percent, number)?
                .filter(|percent| *percent > 0),
            policy: self.variable(policy, |text| {
                text.parse().map_err(|_| "write 0 to 6".to_owned())
            })?,
            priority: self.variable(priority, parse_priority)?,
            ..Terms::default()
        })
    }

    /// Never empty.
    pub fn on(
        self,
        device: &str,
        environment: &[String],
        is_mps: bool,
    ) -> Result<Vec<OsString>, Problem> {
        if let Some(option) = self.own_shm.filter(|_| is_mps) {
            let message =
                format!("{option} would hide the /dev/shm through which the container reaches MPS");
            return Err(usage(
                message,
                "leave it out; that one is as large as the host's",
            ));
        }
        let settings = environment.iter().flat_map(|setting| ["-e", setting]);
        let own = ["--device", device]
            .into_iter()
            .chain(settings)
            .map(OsString::from)
            .collect();
        Ok([self.head, own, self.tail].concat())
    }
}

fn settings_in(path: &Path) -> Result<Vec<String>, Problem> {
    let unreadable = |error| {
        usage(
            format!("--env-file {} cannot be read: {error}", path.display()),
            "name a regular file",
        )
    };
    let bytes = files::read(path, MAX_ENV_FILE_BYTES).map_err(unreadable)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(|line| line.trim_start().to_owned())
        .collect())
}

/// xGPU defines its variable in MiB, so no bare number there is a slip.
fn parse_xgpu_memory(text: &str) -> Result<u32, String> {
    parse_mebibytes(&format!("{text}MiB")).or_else(|_| parse_mebibytes(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Command, Problem> {
        let environment = |name: &str| (name == "GPU_CONTAINER_MEM").then(|| "7".to_owned());
        Command::parse(line.split(' ').map(OsString::from).collect(), environment)
    }

    #[test]
    fn a_variable_is_found_in_each_form_and_only_before_the_image() {
        for (options, mib) in [
            ("-e M=1 image", 1),
            ("-eM=2 image", 2),
            ("-ite M=3 image", 3),
            ("--rm --env M=4 image", 4),
            ("--name x --env=M=5 -d image -e M=6", 5),
            ("-e M=1 -e M image", 7),
            (
                "--unknown-switch --env M=8 --oom-score-adj -5 -e=M=9 image",
                9,
            ),
            ("--rootfs /r -e M=1", 7),
            ("-v /a:/b -i=false -- image -e M=1", 7),
        ] {
            let line = format!(
                "sudo docker container run {}",
                options.replace('M', "GPU_CONTAINER_MEM")
            );
            assert_eq!(
                parse(&line).unwrap().terms().unwrap().memory,
                mib,
                "{options}"
            );
        }
    }

    #[test]
    fn nvidia_s_runtime_gives_way_to_the_device_and_all_else_stays() {
        let words = parse(
            "docker run --runtime nvidia -it --runtime=nvidia --runtime=runc i run --runtime=nvidia --gpus",
        );
        let words = words
            .unwrap()
            .on("d", &["A=1".into()], true)
            .unwrap()
            .join(" ".as_ref());
        assert_eq!(
            words,
            "docker run --device d -e A=1 -it --runtime=runc i run --runtime=nvidia --gpus"
        );
        for line in [
            "docker ps",
            "run",
            "docker run --gpus all i",
            "docker run --privileged i",
            "docker run --device nvidia.com/gpu=all i",
            "docker run --env-file /absent i",
            "docker run -e GPU_IDX=0,1 i",
        ] {
            assert!(
                parse(line).and_then(|command| command.terms()).is_err(),
                "{line}"
            );
        }
    }

    #[test]
    fn another_dev_shm_is_refused_only_under_mps() {
        for (option, hides) in [
            ("--ipc=host", true),
            ("--ipc private", false),
            ("-v /dev/shm:/dev/shm:rw", true),
            ("-v /dev/shm:/data", false),
            ("--tmpfs /dev/shm:size=1g", true),
            ("--mount type=tmpfs,dst=/dev/shm/", true),
        ] {
            let is_refused = |is_mps| {
                parse(&format!("docker run {option} i"))
                    .unwrap()
                    .on("d", &[], is_mps)
                    .is_err()
            };
            assert_eq!([true, false].map(is_refused), [hides, false], "{option}");
        }
    }
}
