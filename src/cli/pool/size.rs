//! Reads `--memory`. Every unit is binary, as it is to CUDA and to Docker.

/// A bare number from here on is no request's GB, as no card has so much.
const MIN_IMPLAUSIBLE_GB: f64 = 512.0;
/// A bare number up to here is a card's size in GB, and as MiB would not hold a CUDA context.
const MAX_IMPLAUSIBLE_MIB: f64 = 192.0;

enum MemorySize {
    Bare(f64),
    Mebibytes(f64),
}

fn parse(text: &str, example: &str) -> Result<MemorySize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let number = digits
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| (0.0..=4e6).contains(number));
    match (number, &lower[digits.len()..]) {
        (Some(number), "") => Ok(MemorySize::Bare(number)),
        (Some(number), "m" | "mi" | "mb" | "mib") => Ok(MemorySize::Mebibytes(number)),
        (Some(number), "g" | "gi" | "gb" | "gib") => Ok(MemorySize::Mebibytes(number * 1024.0)),
        _ => Err(format!("write a size such as {example}")),
    }
}

/// Reads a share's memory, for which a bare number is MiB.
pub fn parse_mebibytes(text: &str) -> Result<u32, String> {
    let example = "5120MiB or 5GiB";
    match parse(text, example)? {
        MemorySize::Bare(0.0) | MemorySize::Mebibytes(0.0) => {
            Err(format!("write a size such as {example}"))
        }
        MemorySize::Bare(number) if number <= MAX_IMPLAUSIBLE_MIB => Err(format!(
            "a bare number is MiB here; write {number}GB, or {number}MiB if you mean so little"
        )),
        MemorySize::Bare(mib) | MemorySize::Mebibytes(mib) => Ok(mib.ceil() as u32),
    }
}

/// Reads the least memory of a vGPU, for which a bare number is GB.
pub fn parse_gigabytes(text: &str) -> Result<u32, String> {
    match parse(text, "20GB or 512MiB")? {
        MemorySize::Bare(number) if number >= MIN_IMPLAUSIBLE_GB => Err(format!(
            "a bare number is GB here; write {number}MiB, or a size such as 20GB"
        )),
        MemorySize::Bare(gigabytes) => Ok(gigabytes.ceil() as u32),
        MemorySize::Mebibytes(mib) => Ok((mib / 1024.0).ceil() as u32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_with_a_unit_means_the_same_to_a_request_and_a_share() {
        for text in ["5120MiB", "5120m", "5120 MB", "5GiB", "5g", "5Gi", "5.0GB"] {
            assert_eq!(
                (parse_mebibytes(text), parse_gigabytes(text)),
                (Ok(5120), Ok(5)),
                "{text}"
            );
        }
        for text in [
            "", "-1", "MiB", "5TB", "5120KiB", "inf", "NaN", "1e99", "5é",
        ] {
            assert!(
                parse_mebibytes(text).is_err() && parse_gigabytes(text).is_err(),
                "{text}"
            );
        }
    }

    #[test]
    fn a_bare_number_is_refused_where_it_can_only_be_a_mistake() {
        assert_eq!(
            (parse_mebibytes("5120"), parse_gigabytes("4")),
            (Ok(5120), Ok(4))
        );
        assert!(parse_mebibytes("4").unwrap_err().contains("write 4GB"));
        assert!(
            parse_gigabytes("5120")
                .unwrap_err()
                .contains("write 5120MiB")
        );
        assert_eq!(
            (parse_mebibytes("4MiB"), parse_mebibytes("0").is_err()),
            (Ok(4), true)
        );
    }
}
