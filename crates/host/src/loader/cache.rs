//! glibc's `/etc/ld.so.cache`, which maps a library's name to its path. Pure.
//!
//! The file has a header, entries of a fixed size, their strings, and an extension that names the `glibc-hwcaps`
//! directories. Before 2.32, `ldconfig` put a table in an older format first, which no loader in use needs.

use std::cmp::Ordering;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0\0";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
const LITTLE_ENDIAN: u32 = 2;
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: u32 = 1;
/// An entry with this bit in its `hwcap` has the index of a `glibc-hwcaps` directory in the low half.
const IN_HWCAPS_DIR: u64 = 1 << 62;
/// An entry's `flags` for a 64-bit glibc library of this architecture.
const NATIVE: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else {
    0x0303
};
/// Entries may share their strings, so a small file could otherwise unfold into gigabytes.
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Cache {
    /// The loader bisects them, so they are in descending order of [`compare_names`].
    entries: Vec<Entry>,
    hwcaps_dirs: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
struct Entry {
    flags: u32,
    name: Vec<u8>,
    path: Vec<u8>,
    os_version: u32,
    hwcap: u64,
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn offset(bytes: &[u8], at: usize) -> Option<usize> {
    usize::try_from(number(bytes, at)?).ok()
}

/// Reads the strings of a cache, up to a total.
struct Strings<'a> {
    bytes: &'a [u8],
    left: usize,
}

impl Strings<'_> {
    /// The string whose offset is stored at `at`.
    fn get(&mut self, at: usize) -> Option<Vec<u8>> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.bytes.get(offset(self.bytes, at)?..)?)
            .ok()?;
        self.left = self.left.checked_sub(text.count_bytes() + 1)?;
        Some(text.to_bytes().to_vec())
    }

    fn hwcaps_dirs(&mut self) -> Option<Vec<Vec<u8>>> {
        let bytes = self.bytes;
        let extension = offset(bytes, 32)?;
        if number(bytes, extension)? != EXTENSION_MAGIC {
            return None;
        }
        for index in 0..offset(bytes, extension + 4)? {
            let section = extension + 8 + 16 * index;
            if number(bytes, section)? == HWCAPS_SECTION {
                let start = offset(bytes, section + 8)?;
                return (0..offset(bytes, section + 12)? / 4)
                    .map(|index| self.get(start + 4 * index))
                    .collect();
            }
        }
        None
    }
}

impl Cache {
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        if bytes.starts_with(OLD_MAGIC) {
            bytes = bytes.get((16 + 12 * offset(bytes, 12)?).next_multiple_of(8)..)?;
        }
        if !bytes.starts_with(MAGIC) {
            return None;
        }
        let mut strings = Strings {
            bytes,
            left: MAX_TEXT_BYTES,
        };
        let mut entries = Vec::new();
        for index in 0..offset(bytes, 20)? {
            let at = HEADER_BYTES + ENTRY_BYTES * index;
            entries.push(Entry {
                flags: number(bytes, at)?,
                name: strings.get(at + 4)?,
                path: strings.get(at + 8)?,
                os_version: number(bytes, at + 12)?,
                hwcap: u64::from_le_bytes(*bytes.get(at + 16..)?.first_chunk()?),
            });
        }
        let hwcaps_dirs = strings.hwcaps_dirs().unwrap_or_default();
        if hwcaps_dirs.is_empty() {
            entries.retain(|entry| entry.hwcap & IN_HWCAPS_DIR == 0);
        }
        Some(Self {
            entries,
            hwcaps_dirs,
        })
    }

    /// Makes `path` the one native library of this name.
    pub fn set(&mut self, name: &str, path: &str) {
        let name = name.as_bytes().to_vec();
        self.entries
            .retain(|entry| entry.name != name || entry.flags != NATIVE);
        let at = self
            .entries
            .partition_point(|entry| compare_names(&entry.name, &name).is_gt());
        self.entries.insert(
            at,
            Entry {
                flags: NATIVE,
                name,
                path: path.into(),
                os_version: 0,
                hwcap: 0,
            },
        );
    }

    /// The limits of [`Self::parse`] keep every offset within 32 bits.
    pub fn to_bytes(&self) -> Vec<u8> {
        let strings_start = HEADER_BYTES + ENTRY_BYTES * self.entries.len();
        let mut strings = Vec::new();
        let mut add_string = |text: &[u8]| {
            let at = (strings_start + strings.len()) as u32;
            strings.extend_from_slice(text);
            strings.push(0);
            at
        };
        let mut table = Vec::new();
        for entry in &self.entries {
            push_numbers(
                &mut table,
                &[
                    entry.flags,
                    add_string(&entry.name),
                    add_string(&entry.path),
                    entry.os_version,
                ],
            );
            table.extend(entry.hwcap.to_le_bytes());
        }
        let dirs: Vec<u32> = self.hwcaps_dirs.iter().map(|dir| add_string(dir)).collect();
        strings.resize(strings.len().next_multiple_of(4), 0);
        let extension = if dirs.is_empty() {
            0
        } else {
            (strings_start + strings.len()) as u32
        };

        let mut bytes = MAGIC.to_vec();
        push_numbers(
            &mut bytes,
            &[
                self.entries.len() as u32,
                strings.len() as u32,
                LITTLE_ENDIAN,
                extension,
                0,
                0,
                0,
            ],
        );
        bytes.extend(table);
        bytes.extend(strings);
        if !dirs.is_empty() {
            // The extension has one section, whose content follows its own 8 bytes and the section's 16.
            push_numbers(
                &mut bytes,
                &[
                    EXTENSION_MAGIC,
                    1,
                    HWCAPS_SECTION,
                    0,
                    extension + 24,
                    4 * dirs.len() as u32,
                ],
            );
            push_numbers(&mut bytes, &dirs);
        }
        bytes
    }
}

fn push_numbers(bytes: &mut Vec<u8>, numbers: &[u32]) {
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
}

/// A part of a name. The loader compares a run of digits as a number, and puts it after any other character.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum NamePart {
    Character(u8),
    Number(u64),
}

fn compare_names(left: &[u8], right: &[u8]) -> Ordering {
    fn parts(name: &[u8]) -> impl Iterator<Item = NamePart> {
        let append = |number: u64, digit: &u8| {
            number
                .saturating_mul(10)
                .saturating_add((digit - b'0').into())
        };
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit())
            .map(move |run| match run {
                [character] if !character.is_ascii_digit() => NamePart::Character(*character),
                digits => NamePart::Number(digits.iter().fold(0, append)),
            })
    }
    parts(left).cmp(parts(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_cache() -> Vec<u8> {
        std::fs::read("/etc/ld.so.cache").unwrap()
    }

    #[test]
    fn names_are_ordered_as_ldconfig_has_ordered_this_machine_s() {
        let entries = Cache::parse(&own_cache()).unwrap().entries;
        assert!(entries.len() > 20);
        assert!(entries.is_sorted_by(|a, b| compare_names(&a.name, &b.name).is_ge()));
        assert!(compare_names(b"libz.so.10", b"libz.so.9").is_gt());
    }

    #[test]
    fn the_table_in_the_older_format_is_passed_over() {
        let mut bytes = OLD_MAGIC.to_vec();
        push_numbers(&mut bytes, &[1, NATIVE, 0, 0, 0]);
        bytes.extend(own_cache());
        assert_eq!(
            Cache::parse(&bytes).unwrap(),
            Cache::parse(&own_cache()).unwrap()
        );
    }

    #[test]
    fn a_damaged_cache_is_refused_or_read_and_causes_no_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut cache = Cache {
            hwcaps_dirs: vec![b"x86-64-v3".to_vec()],
            ..Cache::default()
        };
        cache.set("liba.so.1", "/lib/liba.so.1");
        assert_eq!(Cache::parse(&cache.to_bytes()).as_ref(), Some(&cache));
        let mut refused = 0;
        for _ in 0..5000 {
            let mut bytes = cache.to_bytes();
            let at = rng.usize(MAGIC.len()..bytes.len());
            bytes[at] = rng.u8(..);
            match Cache::parse(&bytes) {
                Some(read) => assert!(Cache::parse(&read.to_bytes()).is_some()),
                None => refused += 1,
            }
        }
        assert!(refused > 0);
    }
}
