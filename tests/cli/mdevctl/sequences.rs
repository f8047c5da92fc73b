//! Random scripts and commands. They keep clear of the differences that `docs/reference/mdevctl.md` lists.

use fastrand::Rng;
use serde_json::json;

use super::tree::{ATTRIBUTES, PARENTS, SCRIPT_DIRS, UUIDS};

/// What the sequences must have printed or called between them, one on a line.
pub const LANDMARKS: &str = "\
manual (defined)
auto (active)
@{1}: {
Device already exists
Device exists under different parent
Device exists with different type
Device is insufficiently specified
Unable to find parent device
does not support mdev type
No available instances
Invalid attribute
is not an active mdev
already defined
Cowardly refusing
Multiple definitions found
Attribute index
Undefine failed
invalid json
value must be of type str
Live modification is not supported
failed with status '3'
Forcing operation
terminated by a signal
does not support action
provides unknown Event type
-e live -a modify
-e get -a attributes
-e post -a stop -s success
-e post -a start -s failure
-e post -a undefine -s success
-e notify -a modify -s success
-e notify -a start -s none";

/// The first is the likeliest, so that commands often meet what earlier ones left.
fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random
        .usize(..choices.len())
        .min(random.usize(..choices.len()))]
}

fn kind(random: &mut Rng) -> &'static str {
    pick(
        random,
        &[
            "nvidia-700",
            "nvidia-700",
            "nvidia-700",
            "nvidia-1000",
            "nvidia-699",
            "nvidia-1",
        ],
    )
}

fn attribute(random: &mut Rng) -> &'static str {
    pick(random, &[ATTRIBUTES[0], ATTRIBUTES[1], "absent"])
}

/// Each one's path and manners.
pub fn scripts(random: &mut Rng) -> Vec<(String, String)> {
    const FULL: &str = r#"{"supports":{"version":2,"actions":["start","stop","define","undefine","modify","attributes"],"events":["pre","post","get","live"]}}"#;
    const PART: &str = r#"{"supports":{"version":3,"actions":["start","define","modify","fly"],"events":["pre","get","soon"]}}"#;
    const QUESTIONS: [&str; 9] = [
        "pre-start",
        "pre-stop",
        "pre-define",
        "pre-undefine",
        "pre-modify",
        "post-start",
        "live-modify",
        "get-attributes",
        "get-capabilities",
    ];
    let reported = [
        "[{\"a\":\"1\"},{\"b\":\"2\"}]",
        "",
        "[{}]",
        "[{\"a\":\"1\"},7]",
        "nonsense",
    ];
    let mut scripts = Vec::new();
    for (folder, most) in [("callouts", 3), ("notifiers", 2)] {
        for number in 0..random.usize(..=most) {
            let manners = format!(
                "own_type={} capabilities='{}' attributes='{}' refuses={} dies={} says={}",
                pick(random, &["", "nvidia-700", "nvidia-1000"]),
                random.choice([FULL, FULL, "", "", PART, "{}"]).unwrap(),
                pick(random, &reported),
                random.choice(QUESTIONS).unwrap(),
                random
                    .choice(QUESTIONS)
                    .filter(|_| random.u8(..3) == 0)
                    .unwrap_or_default(),
                pick(random, &["", "asked"]),
            );
            scripts.push((
                format!(
                    "{}/{folder}/{folder}-{number}",
                    random.choice(SCRIPT_DIRS).unwrap()
                ),
                manners,
            ));
        }
    }
    scripts
}

fn document(random: &mut Rng) -> String {
    let mut json =
        json!({"mdev_type": kind(random), "start": pick(random, &["manual", "auto", "never"])});
    match random.u8(..20) {
        0 => return pick(random, &["{", "", "[]", r#"{"mdev_type":"nvidia-700"}"#]).to_owned(),
        1 => json["attrs"] = [json!("a"), json!([1]), json!([{}])][random.usize(..3)].clone(),
        2 => json["attrs"] = json!([{"a": 1}]),
        3..12 => {
            json["attrs"] = (0..random.u8(..3))
                .map(|n| json!({attribute(random): format!("\"é{n}")}))
                .collect()
        }
        _ => json["unknown"] = json!(true),
    }
    json.to_string()
}

/// The words of a command, and its standard input. In a form, `?` marks an option that may be left out.
pub fn command(random: &mut Rng) -> (Vec<&'static str>, String) {
    let forms = [
        "mdevctl define -u -p -t -a? -f?",
        "mdevctl define -u -p? -t? -a? -f?",
        "mdevctl define -u? -p --jsonfile -f?",
        "mdevctl start -u -f?",
        "mdevctl start -u -p -t -f?",
        "mdevctl start -u? -p? -t?",
        "mdevctl start -u? -p --jsonfile",
        "mdevctl stop -u -f?",
        "mdevctl undefine -u -p? -f?",
        "mdevctl modify -u -p? -t? -a -f?",
        "mdevctl modify -u -p? -m",
        "mdevctl modify -u -p? --addattr --value -i?",
        "mdevctl modify -u -p? --delattr -i?",
        "mdevctl modify -u -p --jsonfile -d? -f?",
        "mdevctl modify -u -p? --jsonfile -l -d? -f?",
        "mdevctl list -d? -v? --dumpjson? -u? -p?",
        "mdevctl list -d? -v",
        "lsmdev -d? -v? --dumpjson?",
        "mdevctl types -p? --dumpjson?",
        "mdevctl start-parent-mdevs",
    ];
    let mut words = Vec::new();
    for word in random.choice(forms).unwrap().split(' ') {
        if word.ends_with('?') && random.bool() {
            continue;
        }
        let word = word.trim_end_matches('?');
        words.push(word);
        words.extend(match word {
            "-u" => Some(pick(random, &UUIDS)),
            "-p" | "start-parent-mdevs" => Some(pick(
                random,
                &[
                    PARENTS[0],
                    PARENTS[0],
                    PARENTS[1],
                    PARENTS[2],
                    "0000:99:00.0",
                ],
            )),
            "-t" => Some(kind(random)),
            "-i" => Some(pick(random, &["0", "1", "5"])),
            "--addattr" => Some(attribute(random)),
            "--value" => Some("frame_rate_limiter=0"),
            "--jsonfile" => Some("/dev/stdin"),
            _ => None,
        });
    }
    (words, document(random))
}
