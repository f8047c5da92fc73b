//! Mutates JSON by its values. Changing bytes at random almost always breaks the syntax instead.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// Mutates a JSON document. libFuzzer does the work one time in four, and for what is not JSON.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    if let Ok(mut value) = serde_json::from_slice::<Value>(&data[..size])
        && rng.u8(..4) > 0
    {
        let document = value.clone();
        mutate_value(&mut value, &document, &mut rng);
        let text = value.to_string();
        if text.len() <= max_size {
            data[..text.len()].copy_from_slice(text.as_bytes());
            return text.len();
        }
    }
    fuzzer_mutate(data, size, max_size)
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    }
}

/// Picks any part of the document.
fn random_part<'a>(value: &'a Value, rng: &mut Rng) -> &'a Value {
    let child = match value {
        Value::Array(items) => rng.choice(items),
        Value::Object(fields) => rng.choice(fields.values()),
        _ => None,
    };
    match child {
        Some(child) if rng.u8(..8) > 0 => random_part(child, rng),
        _ => value,
    }
}

fn random_number(rng: &mut Rng) -> Value {
    match rng.u8(..3) {
        0 => json!(rng.u64(..10)),
        1 => json!(rng.u64(..1200)),
        _ => json!(u64::MAX >> rng.choice([0, 1, 20, 32, 33, 40, 48, 54, 56]).unwrap_or(0)),
    }
}

fn mutate_value(value: &mut Value, document: &Value, rng: &mut Rng) {
    if let Some(child) = rng.choice(children(value))
        && rng.u8(..6) > 0
    {
        mutate_value(child, document, rng);
        return;
    }
    match (value, rng.u8(..8)) {
        (value, 0) => *value = Value::Null,
        (value, 1) => *value = random_part(document, rng).clone(),
        (Value::Bool(flag), _) => *flag = !*flag,
        (value @ (Value::Null | Value::Number(_)), _) => *value = random_number(rng),
        (Value::String(text), _) => {
            let mut bytes = text.clone().into_bytes();
            let size = text.len();
            bytes.resize(size + 32, 0);
            let size = fuzzer_mutate(&mut bytes, size, size + 32);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (Value::Array(items), _) if items.is_empty() => {
            items.push(random_part(document, rng).clone())
        }
        (Value::Array(items), 2) => items.clear(),
        (Value::Array(items), 3 | 4) => _ = items.remove(rng.usize(..items.len())),
        (Value::Array(items), _) => {
            let mut copy = items[rng.usize(..items.len())].clone();
            mutate_value(&mut copy, document, rng);
            items.push(copy);
        }
        (Value::Object(fields), _) => {
            let Some(key) = rng.choice(fields.keys()).cloned() else {
                return;
            };
            let moved = fields.shift_remove(&key);
            if let Some(new_key) = random_part(document, rng).as_str()
                && let Some(moved) = moved
            {
                fields.insert(new_key.to_owned(), moved);
            }
        }
    }
}
