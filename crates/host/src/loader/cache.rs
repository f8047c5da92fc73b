//! Parses and writes glibc's `/etc/ld.so.cache`, which maps a library's name to its path. This
//! module does no I/O.
//!
//! The file has a header, entries of a fixed size, their strings, and an extension that names the
//! `glibc-hwcaps` directories. Before 2.32, `ldconfig` put a table in an older format first, which
//! no loader in use needs.

use std::cmp::Ordering;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0\0";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
const LITTLE_ENDIAN: u32 = 2;
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: u32 = 1;
/// An entry with this bit in its `hwcap` has the index of a `glibc-hwcaps` directory in the low
/// half.
const IN_HWCAPS_DIR: u64 = 1 << 62;
/// An entry's `flags` for a 64-bit glibc library of this architecture.
const NATIVE_FLAGS: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else {
    0x0303
};
/// Entries may share their strings, so a small file could otherwise unfold into gigabytes.
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct LoaderCache {
    /// The loader bisects the entries, so they are in descending order of [`compare_names`].
    entries: Vec<LoaderCacheEntry>,
    hwcaps_dirs: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
struct LoaderCacheEntry {
    flags: u32,
    name: Vec<u8>,
    path: Vec<u8>,
    os_version: u32,
    hwcap: u64,
}

fn read_u32(bytes: &[u8], position: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(position..)?.first_chunk()?))
}

fn read_usize(bytes: &[u8], position: usize) -> Option<usize> {
    usize::try_from(read_u32(bytes, position)?).ok()
}

/// A reader of a cache's strings, which stops at a total length.
struct CacheStringReader<'a> {
    bytes: &'a [u8],
    bytes_left: usize,
}

impl CacheStringReader<'_> {
    /// Reads the string whose offset is stored at `position`.
    fn get(&mut self, position: usize) -> Option<Vec<u8>> {
        let text = std::ffi::CStr::from_bytes_until_nul(
            self.bytes.get(read_usize(self.bytes, position)?..)?,
        )
        .ok()?;
        self.bytes_left = self.bytes_left.checked_sub(text.count_bytes() + 1)?;
        Some(text.to_bytes().to_vec())
    }

    fn hwcaps_dirs(&mut self) -> Option<Vec<Vec<u8>>> {
        let bytes = self.bytes;
        let extension = read_usize(bytes, 32)?;
        if read_u32(bytes, extension)? != EXTENSION_MAGIC {
            return None;
        }
        for index in 0..read_usize(bytes, extension + 4)? {
            let section = extension + 8 + 16 * index;
            if read_u32(bytes, section)? == HWCAPS_SECTION {
                let start = read_usize(bytes, section + 8)?;
                return (0..read_usize(bytes, section + 12)? / 4)
                    .map(|index| self.get(start + 4 * index))
                    .collect();
            }
        }
        None
    }
}

impl LoaderCache {
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        if bytes.starts_with(OLD_MAGIC) {
            bytes = bytes.get((16 + 12 * read_usize(bytes, 12)?).next_multiple_of(8)..)?;
        }
        if !bytes.starts_with(MAGIC) {
            return None;
        }
        let mut strings = CacheStringReader {
            bytes,
            bytes_left: MAX_TEXT_BYTES,
        };
        let mut entries = Vec::new();
        for index in 0..read_usize(bytes, 20)? {
            let position = HEADER_BYTES + ENTRY_BYTES * index;
            entries.push(LoaderCacheEntry {
                flags: read_u32(bytes, position)?,
                name: strings.get(position + 4)?,
                path: strings.get(position + 8)?,
                os_version: read_u32(bytes, position + 12)?,
                hwcap: u64::from_le_bytes(*bytes.get(position + 16..)?.first_chunk()?),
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
            .retain(|entry| entry.name != name || entry.flags != NATIVE_FLAGS);
        let position = self
            .entries
            .partition_point(|entry| compare_names(&entry.name, &name).is_gt());
        self.entries.insert(
            position,
            LoaderCacheEntry {
                flags: NATIVE_FLAGS,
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
            let position = (strings_start + strings.len()) as u32;
            strings.extend_from_slice(text);
            strings.push(0);
            position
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
            // The extension has one section, whose content follows its own 8 bytes and the
            // section's 16.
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

/// A part of a name. The loader compares a run of digits as a number, and puts it after any other
/// character.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum LibraryNamePart {
    Character(u8),
    Number(u64),
}

fn compare_names(left: &[u8], right: &[u8]) -> Ordering {
    fn parts(name: &[u8]) -> impl Iterator<Item = LibraryNamePart> {
        let append = |number: u64, digit: &u8| {
            number
                .saturating_mul(10)
                .saturating_add((digit - b'0').into())
        };
        name.chunk_by(|left, right| left.is_ascii_digit() && right.is_ascii_digit())
            .map(move |run| match run {
                [character] if !character.is_ascii_digit() => {
                    LibraryNamePart::Character(*character)
                }
                digits => LibraryNamePart::Number(digits.iter().fold(0, append)),
            })
    }
    parts(left).cmp(parts(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host_cache() -> Vec<u8> {
        std::fs::read("/etc/ld.so.cache").unwrap()
    }

    #[test]
    fn names_are_ordered_as_ldconfig_has_ordered_this_machine_s() {
        let entries = LoaderCache::parse(&host_cache()).unwrap().entries;
        assert!(entries.len() > 20);
        assert!(entries.is_sorted_by(|a, b| compare_names(&a.name, &b.name).is_ge()));
        assert!(compare_names(b"libz.so.10", b"libz.so.9").is_gt());
    }

    #[test]
    fn the_table_in_the_older_format_is_passed_over() {
        let mut bytes = OLD_MAGIC.to_vec();
        push_numbers(&mut bytes, &[1, NATIVE_FLAGS, 0, 0, 0]);
        bytes.extend(host_cache());
        assert_eq!(
            LoaderCache::parse(&bytes).unwrap(),
            LoaderCache::parse(&host_cache()).unwrap()
        );
    }

    #[test]
    fn a_damaged_cache_is_refused_or_read_and_causes_no_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut cache = LoaderCache {
            hwcaps_dirs: vec![b"x86-64-v3".to_vec()],
            ..LoaderCache::default()
        };
        cache.set("liba.so.1", "/lib/liba.so.1");
        assert_eq!(LoaderCache::parse(&cache.to_bytes()).as_ref(), Some(&cache));
        let mut refused = 0;
        for _ in 0..5000 {
            let mut bytes = cache.to_bytes();
            let position = rng.usize(MAGIC.len()..bytes.len());
            bytes[position] = rng.u8(..);
            match LoaderCache::parse(&bytes) {
                Some(read) => assert!(LoaderCache::parse(&read.to_bytes()).is_some()),
                None => refused += 1,
            }
        }
        assert!(refused > 0);
    }
}
