//! Mutates JSON by its values. Changing bytes at random almost always breaks the syntax instead.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// One time in four, and for what is not JSON, it leaves the work to libFuzzer.
pub fn mutate(data: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let parsed = serde_json::from_slice(&data[..size])
        .ok()
        .filter(|_| rng.u8(..4) > 0);
    let text = parsed.map(|mut value: Value| {
        let whole = value.clone();
        change(&mut value, &whole, &mut rng);
        value.to_string()
    });
    match text.filter(|text| text.len() <= most) {
        Some(text) => {
            data[..text.len()].copy_from_slice(text.as_bytes());
            text.len()
        }
        None => fuzzer_mutate(data, size, most),
    }
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    }
}

/// Any part of the document.
fn part<'a>(value: &'a Value, rng: &mut Rng) -> &'a Value {
    let inner = match value {
        Value::Array(items) => rng.choice(items),
        Value::Object(fields) => rng.choice(fields.values()),
        _ => None,
    };
    inner
        .filter(|_| rng.u8(..8) > 0)
        .map_or(value, |inner| part(inner, rng))
}

fn number(rng: &mut Rng) -> Value {
    match rng.u8(..3) {
        0 => json!(rng.u64(..10)),
        1 => json!(rng.u64(..1200)),
        _ => json!(u64::MAX >> rng.choice([0, 1, 20, 32, 33, 40, 48, 54, 56]).unwrap_or(0)),
    }
}

fn change(value: &mut Value, whole: &Value, rng: &mut Rng) {
    if let Some(inner) = rng.choice(children(value)).filter(|_| rng.u8(..6) > 0) {
        return change(inner, whole, rng);
    }
    match (value, rng.u8(..8)) {
        (value, 0) => *value = Value::Null,
        (value, 1) => *value = part(whole, rng).clone(),
        (Value::Bool(flag), _) => *flag = !*flag,
        (value @ (Value::Null | Value::Number(_)), _) => *value = number(rng),
        (Value::String(text), _) => {
            let (mut bytes, size) = (text.clone().into_bytes(), text.len());
            bytes.resize(size + 32, 0);
            let size = fuzzer_mutate(&mut bytes, size, size + 32);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (Value::Array(items), _) if items.is_empty() => items.push(part(whole, rng).clone()),
        (Value::Array(items), 2) => items.clear(),
        (Value::Array(items), 3 | 4) => _ = items.remove(rng.usize(..items.len())),
        (Value::Array(items), _) => {
            let mut copy = items[rng.usize(..items.len())].clone();
            change(&mut copy, whole, rng);
            items.push(copy);
        }
        (Value::Object(fields), _) => {
            let Some(key) = rng.choice(fields.keys()).cloned() else {
                return;
            };
            let moved = fields.shift_remove(&key);
            fields.extend(part(whole, rng).as_str().map(str::to_owned).zip(moved));
        }
    }
}
