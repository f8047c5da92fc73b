//! Random scripts and commands. They keep clear of the differences that `docs/reference/mdevctl.md`
//! lists.

use fastrand::Rng;
use serde_json::json;

use super::test_host::{ATTRIBUTES, PARENTS, SCRIPT_DIRS, UUIDS};

/// Each line is a text that some sequence must have printed, or passed to a script.
pub const REQUIRED_OUTPUTS: &str = "\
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

/// Picks a choice at random. The first is the likeliest, so that commands often meet what earlier
/// ones left.
fn pick_favouring_first<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    let first_draw = random.usize(..choices.len());
    let second_draw = random.usize(..choices.len());
    choices[first_draw.min(second_draw)]
}

fn random_type(random: &mut Rng) -> &'static str {
    pick_favouring_first(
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

fn random_attribute(random: &mut Rng) -> &'static str {
    pick_favouring_first(random, &[ATTRIBUTES[0], ATTRIBUTES[1], "absent"])
}

/// Makes up callouts and notifiers. The result has the path of each, and its settings for
/// `script.sh`.
pub fn scripts(random: &mut Rng) -> Vec<(String, String)> {
    const FULL_CAPABILITIES: &str = r#"{"supports":{"version":2,"actions":["start","stop","define","undefine","modify","attributes"],"events":["pre","post","get","live"]}}"#;
    const PARTIAL_CAPABILITIES: &str = r#"{"supports":{"version":3,"actions":["start","define","modify","fly"],"events":["pre","get","soon"]}}"#;
    const EVENTS_AND_ACTIONS: [&str; 9] = [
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
    let reported_attributes = [
        "[{\"a\":\"1\"},{\"b\":\"2\"}]",
        "",
        "[{}]",
        "[{\"a\":\"1\"},7]",
        "nonsense",
    ];
    let mut scripts = Vec::new();
    for (folder, max_scripts) in [("callouts", 3), ("notifiers", 2)] {
        for number in 0..random.usize(..=max_scripts) {
            let own_type = pick_favouring_first(random, &["", "nvidia-700", "nvidia-1000"]);
            let capabilities = random
                .choice([
                    FULL_CAPABILITIES,
                    FULL_CAPABILITIES,
                    "",
                    "",
                    PARTIAL_CAPABILITIES,
                    "{}",
                ])
                .unwrap();
            let attributes = pick_favouring_first(random, &reported_attributes);
            let refuses = random.choice(EVENTS_AND_ACTIONS).unwrap();
            let fatal_call = random.choice(EVENTS_AND_ACTIONS).unwrap();
            let dies = if random.u8(..3) == 0 { fatal_call } else { "" };
            let says = pick_favouring_first(random, &["", "asked"]);
            let settings = format!(
                "own_type={own_type} capabilities='{capabilities}' attributes='{attributes}' \
                 refuses={refuses} dies={dies} says={says}"
            );
            let dir = random.choice(SCRIPT_DIRS).unwrap();
            scripts.push((format!("{dir}/{folder}/{folder}-{number}"), settings));
        }
    }
    scripts
}

fn random_definition(random: &mut Rng) -> String {
    let mut json = json!({"mdev_type": random_type(random), "start": pick_favouring_first(random, &["manual", "auto", "never"])});
    match random.u8(..20) {
        0 => {
            return pick_favouring_first(random, &["{", "", "[]", r#"{"mdev_type":"nvidia-700"}"#])
                .to_owned();
        }
        1 => json["attrs"] = [json!("a"), json!([1]), json!([{}])][random.usize(..3)].clone(),
        2 => json["attrs"] = json!([{"a": 1}]),
        3..12 => {
            json["attrs"] = (0..random.u8(..3))
                .map(|n| json!({random_attribute(random): format!("\"é{n}")}))
                .collect()
        }
        _ => json["unknown"] = json!(true),
    }
    json.to_string()
}

/// Makes up the words of a command, and its standard input. In a form, `?` marks an option that
/// may be left out.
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
        let value = match word {
            "-u" => Some(pick_favouring_first(random, &UUIDS)),
            "-p" | "start-parent-mdevs" => Some(pick_favouring_first(
                random,
                &[
                    PARENTS[0],
                    PARENTS[0],
                    PARENTS[1],
                    PARENTS[2],
                    "0000:99:00.0",
                ],
            )),
            "-t" => Some(random_type(random)),
            "-i" => Some(pick_favouring_first(random, &["0", "1", "5"])),
            "--addattr" => Some(random_attribute(random)),
            "--value" => Some("frame_rate_limiter=0"),
            "--jsonfile" => Some("/dev/stdin"),
            _ => None,
        };
        if let Some(value) = value {
            words.push(value);
        }
    }
    (words, random_definition(random))
}
