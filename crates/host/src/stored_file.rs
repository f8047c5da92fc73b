//! A small file of vgpuctl's state, with copies from which it is repaired.
//!
//! Each copy ends in a seal: a generation, which grows with each write, and a digest. A reader
//! takes the newest copy that is whole, so a file that is deleted, damaged or replaced by an older
//! one costs nothing. A removal leaves a tombstone in the copies. A file in `/var/lib` has a copy
//! there and one in `/run`; a file in `/run` has one copy.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use vgpuctl_core::model::{Problem, ProblemCode, derived_uuid};
use vgpuctl_core::paths::{self, HostRoot, STATE_DIR};

use crate::files;

/// These directories of `STATE_DIR` have stored files.
const STATE_SUBDIRS: [&str; 4] = [
    "",
    paths::RECORDS.dir(),
    paths::POOL_LAYOUTS.dir(),
    paths::JOB_DEFINITIONS.dir(),
];
const RUN_SUBDIRS: [&str; 3] = ["", paths::HEALTH.dir(), paths::STARTED_MPS.dir()];
const TOMBSTONE: &str = "# removed";

/// A seal is the last member of a JSON object, or else a last line.
const OBJECT_END: &str = "\n}\n";
const SEAL_IN_OBJECT: (&str, &str) = (",\n  \"seal\": \"", "\"\n}\n");
const SEAL_AS_LINE: (&str, &str) = ("\n# seal: ", "\n");

pub struct StoredFile<'a> {
    root: &'a HostRoot,
    path: PathBuf,
    copies: Vec<PathBuf>,
    max_bytes: u64,
    is_private: bool,
}

/// One generation of a stored file's content.
#[derive(Clone, PartialEq)]
struct StoredFileGeneration {
    /// A file with no seal, as the first release wrote them, has generation 0.
    generation: u64,
    /// The text is `None` if the file has been removed.
    text: Option<String>,
}

/// The result of reading the original or one copy. It is `Ok(None)` if that file is absent.
type StoredFileReadResult = io::Result<Option<StoredFileGeneration>>;

/// The results of reading a stored file's original and each of its copies.
struct OriginalAndCopies {
    original: StoredFileReadResult,
    copies: Vec<StoredFileReadResult>,
}

impl StoredFileGeneration {
    fn digest(&self) -> uuid::Uuid {
        derived_uuid(&format!(
            "{} {}",
            self.generation,
            self.text.as_deref().unwrap_or(TOMBSTONE)
        ))
    }

    fn sealed(&self) -> String {
        let text = self.text.as_deref().unwrap_or(TOMBSTONE);
        let (body, (open, close)) = text
            .strip_suffix(OBJECT_END)
            .map_or((text, SEAL_AS_LINE), |body| (body, SEAL_IN_OBJECT));
        format!("{body}{open}{} {}{close}", self.generation, self.digest())
    }

    /// Gives `None` for a text with no seal.
    fn unseal(sealed: &str) -> Option<io::Result<Self>> {
        let split = |(open, close): (&str, &str)| sealed.strip_suffix(close)?.rsplit_once(open);
        let (text, seal) = match split(SEAL_IN_OBJECT) {
            Some((body, seal)) => (format!("{body}{OBJECT_END}"), seal),
            None => split(SEAL_AS_LINE).map(|(body, seal)| (body.to_owned(), seal))?,
        };
        let (generation, digest) = seal.split_once(' ').unwrap_or_default();
        let text = if text == TOMBSTONE { None } else { Some(text) };
        let version = Self {
            generation: generation.parse().unwrap_or(0),
            text,
        };
        if version.digest().to_string() == digest {
            Some(Ok(version))
        } else {
            Some(Err(io::Error::other("its content does not match its seal")))
        }
    }
}

impl OriginalAndCopies {
    /// Gives the newest intact version. Among equals the original wins, unless it is a beginning of
    /// its copy.
    fn newest(&self) -> Option<&StoredFileGeneration> {
        let is_cut_short = |short: &StoredFileGeneration, long: &StoredFileGeneration| match (
            &short.text,
            &long.text,
        ) {
            (Some(short), Some(long)) => long.starts_with(short),
            _ => false,
        };
        let intact = [&self.original]
            .into_iter()
            .chain(&self.copies)
            .flatten()
            .flatten();
        intact.reduce(|best, other| {
            let is_equal = other.generation == best.generation;
            if other.generation > best.generation || is_equal && is_cut_short(best, other) {
                other
            } else {
                best
            }
        })
    }

    /// Gives the newest version, or the error of an original that no copy can stand in for.
    fn into_newest(self) -> StoredFileReadResult {
        let is_forbidden = self.original.as_ref().is_err_and(is_forbidden);
        match self.newest() {
            Some(newest) if !is_forbidden => Ok(Some(newest.clone())),
            _ => self.original,
        }
    }
}

fn is_forbidden(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

/// Keeps other processes from writing or repairing state. If there is no room for the lock, the
/// work goes on without it.
pub fn lock_state(root: &HostRoot) -> Option<File> {
    let file = files::open_lock(&root.run_path(paths::STATE_LOCK), 0o600).ok()?;
    file.lock().ok()?;
    Some(file)
}

impl<'a> StoredFile<'a> {
    /// Gives the file of this name in `/var/lib/vgpuctl`.
    pub fn persistent(root: &'a HostRoot, name: &str) -> Self {
        let dir = root.path(STATE_DIR);
        // This file names guests, so only root may read it, and it grows with their number.
        let is_private = name == paths::CLAIMS;
        Self {
            root,
            path: dir.join(name),
            copies: vec![
                dir.join(paths::COPIES).join(name),
                root.run_path(paths::COPIES).join(name),
            ],
            max_bytes: if is_private { 64 << 20 } else { 1 << 20 },
            is_private,
        }
    }

    /// Gives the file of this name in `/run/vgpuctl`.
    pub fn of_this_boot(root: &'a HostRoot, name: &str) -> Self {
        let copies = vec![root.run_path(paths::RUN_DIR_COPIES).join(name)];
        Self {
            root,
            path: root.run_path(name),
            copies,
            max_bytes: 4 << 20,
            is_private: false,
        }
    }

    /// Lists the names in a directory of `/var/lib/vgpuctl`, with those that only a copy has.
    /// `subdir` ends in `/`.
    pub fn persistent_names(root: &HostRoot, subdir: &str) -> io::Result<BTreeSet<String>> {
        let dir = root.path(STATE_DIR);
        let mut names = names_in(&dir, subdir)?;
        for copies in [dir.join(paths::COPIES), root.run_path(paths::COPIES)] {
            names.extend(names_in(&copies, subdir).unwrap_or_default());
        }
        names.retain(|name| Self::is_persistent_name(name));
        Ok(names)
    }

    pub fn is_persistent_name(name: &str) -> bool {
        let is_plain = |rest: &str| !rest.contains('/') && !rest.starts_with('.');
        (name.ends_with(".json") || name.ends_with(".toml"))
            && STATE_SUBDIRS
                .iter()
                .any(|subdir| name.strip_prefix(subdir).is_some_and(is_plain))
    }

    /// Lists every name that [`Self::persistent`] has a file or a copy for.
    pub fn all_persistent_names(root: &HostRoot) -> BTreeSet<String> {
        STATE_SUBDIRS
            .iter()
            .flat_map(|subdir| Self::persistent_names(root, subdir).unwrap_or_default())
            .collect()
    }

    /// Lists the names in a directory of `/run/vgpuctl`, with those that only a copy has.
    pub fn names_of_this_boot(root: &HostRoot, subdir: &str) -> BTreeSet<String> {
        let dirs = [root.run_path(""), root.run_path(paths::RUN_DIR_COPIES)];
        dirs.iter()
            .flat_map(|dir| names_in(dir, subdir).unwrap_or_default())
            .collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `verified` holds the last sealed text that was found whole, with what it unsealed to. The
    /// copies are nearly always equal, so their digest is computed once.
    fn read_one(
        &self,
        path: &Path,
        verified: &mut Option<(String, StoredFileGeneration)>,
    ) -> StoredFileReadResult {
        let text = match files::read(path, self.max_bytes) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => String::from_utf8(bytes?).map_err(io::Error::other)?,
        };
        if let Some((sealed, version)) = verified
            && *sealed == text
        {
            return Ok(Some(version.clone()));
        }
        if let Some(version) = StoredFileGeneration::unseal(&text).transpose()? {
            *verified = Some((text, version.clone()));
            return Ok(Some(version));
        }
        if path != self.path || text.contains('\0') {
            return Err(io::Error::other("it is cut short or overwritten"));
        }
        if path.extension() == Some("json".as_ref()) {
            serde_json::from_str::<IgnoredAny>(&text)?;
        }
        Ok(Some(StoredFileGeneration {
            generation: 0,
            text: Some(text),
        }))
    }

    /// The original is written first and read last, so a write in between does not make it look
    /// older than a copy.
    fn read_all(&self) -> OriginalAndCopies {
        let mut verified = None;
        let mut read = |path: &PathBuf| self.read_one(path, &mut verified);
        OriginalAndCopies {
            copies: self.copies.iter().map(&mut read).collect(),
            original: read(&self.path),
        }
    }

    /// Gives `None` if there is no such file, and an error if neither it nor a copy can be read.
    pub fn read(&self) -> io::Result<Option<String>> {
        Ok(self
            .read_all()
            .into_newest()?
            .and_then(|version| version.text))
    }

    /// Says whether the file exists, even if it cannot be read.
    pub fn exists(&self) -> bool {
        !matches!(self.read(), Ok(None))
    }

    /// Says whether the file's text, or its removal, is on record.
    pub fn is_known(&self) -> bool {
        self.read_all().newest().is_some()
    }

    fn next_version(&self, text: Option<String>) -> StoredFileGeneration {
        let generation = self
            .read_all()
            .newest()
            .map_or(0, |newest| newest.generation);
        StoredFileGeneration {
            generation: generation.saturating_add(1),
            text,
        }
    }

    fn write_version(&self, path: &Path, version: &StoredFileGeneration) -> io::Result<()> {
        let sealed = version.sealed();
        if path == self.path && version.text.is_none() {
            files::remove(path)
        } else if sealed.len() as u64 > self.max_bytes {
            Err(io::Error::other(format!(
                "at more than {} bytes it could not be read again",
                self.max_bytes
            )))
        } else if self.is_private {
            files::replace_private(path, sealed.as_bytes())
        } else {
            files::replace(path, sealed.as_bytes())
        }
    }

    /// Writes the text, which is on disk when the call returns. A copy that cannot be written is
    /// reported by the next `repair_all`.
    pub fn write(&self, text: &str) -> Result<(), Problem> {
        let _lock = lock_state(self.root);
        let version = self.next_version(Some(text.to_owned()));
        self.write_version(&self.path, &version)
            .map_err(files::write_problem(&self.path))?;
        for copy in &self.copies {
            _ = self.write_version(copy, &version);
        }
        Ok(())
    }

    /// Removes the file, and succeeds if it is already gone.
    pub fn remove(&self) -> Result<(), Problem> {
        if !self.exists() {
            return Ok(());
        }
        let _lock = lock_state(self.root);
        let tombstone = self.next_version(None);
        for path in self.copies.iter().chain([&self.path]) {
            // A full disk takes no tombstone, but lets the copy go.
            let removed = self
                .write_version(path, &tombstone)
                .or_else(|_| files::remove(path));
            removed.map_err(files::write_problem(path))?;
        }
        Ok(())
    }

    /// Keeps the original under a name that ends in `.corrupt-<n>`, and gives that name.
    pub fn set_aside(&self) -> Result<PathBuf, Problem> {
        let extension = self
            .path
            .extension()
            .map(|extension| format!("{}.", extension.display()))
            .unwrap_or_default();
        files::move_aside(&self.path, &format!("{extension}corrupt"))
    }

    /// Says what is wrong with the original or a copy, if another can repair it. A copy that is
    /// only absent or behind is no damage, since a run can be killed between two writes.
    fn damage(&self, reading: &OriginalAndCopies) -> Option<String> {
        let newest = reading.newest()?;
        let path = self.path.display();
        match &reading.original {
            Err(error) if is_forbidden(error) => return None,
            _ if newest.text.is_none() => return None,
            Err(error) => return Some(format!("{path} is damaged: {error}")),
            Ok(None) => return Some(format!("{path} is missing")),
            Ok(Some(version)) if version != newest => {
                return Some(format!("{path} is cut short, or out of date"));
            }
            Ok(Some(_)) => {}
        }
        let mut copies = self.copies.iter().zip(&reading.copies);
        copies.find_map(|(path, copy)| {
            let error = copy.as_ref().err()?;
            Some(format!("{} is damaged: {error}", path.display()))
        })
    }

    fn outdated_paths(
        &self,
        reading: &OriginalAndCopies,
        newest: &StoredFileGeneration,
    ) -> Vec<&PathBuf> {
        let is_current =
            |copy: &StoredFileReadResult| matches!(copy, Ok(Some(version)) if version == newest);
        let copies = self.copies.iter().zip(&reading.copies);
        let mut paths: Vec<_> = copies
            .filter(|(_, copy)| !is_current(copy))
            .map(|(path, _)| path)
            .collect();
        let is_rightly_absent = newest.text.is_none() && matches!(reading.original, Ok(None));
        if !is_current(&reading.original) && !is_rightly_absent {
            paths.insert(0, &self.path);
        }
        paths
    }

    fn repair(&self) -> Option<Problem> {
        let reading = self.read_all();
        if self.outdated_paths(&reading, reading.newest()?).is_empty() {
            return None;
        }
        let _lock = lock_state(self.root);
        let reading = self.read_all();
        let newest = reading.newest()?;
        let damage = self.damage(&reading);
        if let Err(error) = &reading.original
            && !is_forbidden(error)
        {
            _ = self.set_aside();
        }
        let mut failure = None;
        for path in self.outdated_paths(&reading, newest) {
            if let Err(error) = self.write_version(path, newest) {
                failure.get_or_insert(files::cannot_write(path, &error));
            }
        }
        match (damage, failure) {
            (Some(damage), None) => Some(repaired_warning(&damage)),
            (Some(damage), Some(failure)) => Some(Problem::failed(
                ProblemCode::StateDamaged,
                format!("{damage}; {}", failure.message),
                failure.remedy,
            )),
            (None, Some(failure)) => Some(Problem::warning(
                ProblemCode::CopyFailed,
                failure.message,
                failure.remedy,
            )),
            (None, None) => None,
        }
    }
}

pub fn repaired_warning(damage: &str) -> Problem {
    let remedy = "if nobody has touched that file, check the disk";
    Problem::warning(
        ProblemCode::StateRepaired,
        format!("{damage}. It has been repaired from a copy"),
        remedy,
    )
}

fn names_in(dir: &Path, subdir: &str) -> io::Result<BTreeSet<String>> {
    let names = files::list(&dir.join(subdir))?
        .into_iter()
        .filter_map(|path| files::name_as::<String>(&path));
    Ok(names
        .filter(|name| !name.starts_with('.'))
        .map(|name| format!("{subdir}{name}"))
        .collect())
}

fn all_files(root: &HostRoot) -> Vec<StoredFile<'_>> {
    let copies = root.run_path(paths::RUN_DIR_COPIES);
    let run_names = RUN_SUBDIRS
        .iter()
        .flat_map(|subdir| names_in(&copies, subdir).unwrap_or_default());
    let run_names = run_names.filter(|name| !copies.join(name).is_dir());
    let persistent = StoredFile::all_persistent_names(root)
        .into_iter()
        .map(|name| StoredFile::persistent(root, &name));
    persistent
        .chain(run_names.map(|name| StoredFile::of_this_boot(root, &name)))
        .collect()
}

/// Reports the damage that a copy can repair. A file with no whole copy is reported by whoever
/// reads it.
pub fn find_damage(root: &HostRoot) -> Vec<Problem> {
    let remedy = "a copy stands in for it; the daemon or `vgpuctl apply` repairs it";
    let stored = all_files(root);
    // The second reading rules out a removal that was under way during the first.
    let damaged = stored
        .iter()
        .filter(|file| file.damage(&file.read_all()).is_some());
    let damage = damaged.filter_map(|file| file.damage(&file.read_all()));
    damage
        .map(|damage| Problem::failed(ProblemCode::StateDamaged, damage, remedy))
        .collect()
}

/// Brings every file and copy up to the newest whole one.
pub fn repair_all(root: &HostRoot) -> Vec<Problem> {
    all_files(root)
        .iter()
        .filter_map(StoredFile::repair)
        .collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use vgpuctl_core::paths::HostRoot;

    use super::*;

    const OBJECT: &str = "{\n  \"version\": 1\n}\n";

    fn codes(problems: Vec<Problem>) -> Vec<ProblemCode> {
        problems.into_iter().map(|problem| problem.code).collect()
    }

    #[test]
    fn an_original_that_is_cut_anywhere_changed_or_older_is_read_from_a_copy_and_repaired() {
        for (name, old, new) in [
            ("a.json", "{}", OBJECT),
            ("definitions.v1/a.toml", "a = 1\n", "a = 2\nb = 3\n"),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let root = HostRoot::new(dir.path());
            let file = StoredFile::persistent(&root, name);
            file.write(old).unwrap();
            let older = fs::read(file.path()).unwrap();
            file.write(new).unwrap();
            let intact = fs::read(file.path()).unwrap();
            let mut changed = intact.clone();
            changed[4] = b'7';
            for damage in (0..intact.len())
                .map(|length| intact[..length].to_vec())
                .chain([older, changed])
            {
                fs::write(file.path(), &damage).unwrap();
                assert_eq!(file.read().unwrap().unwrap(), new);
                assert_eq!(codes(find_damage(&root)), [ProblemCode::StateDamaged]);
                assert_eq!(codes(repair_all(&root)), [ProblemCode::StateRepaired]);
                assert_eq!(fs::read(file.path()).unwrap(), intact);
            }
            assert_eq!((find_damage(&root), repair_all(&root)), (vec![], vec![]));
        }
    }

    #[test]
    fn a_removed_file_does_not_come_back_with_an_older_copy() {
        let dir = tempfile::tempdir().unwrap();
        let root = HostRoot::new(dir.path());
        let file = StoredFile::persistent(&root, "a.json");
        file.write(OBJECT).unwrap();
        let older = fs::read(file.path()).unwrap();
        file.remove().unwrap();
        for path in [&file.path, &file.copies[0]] {
            fs::write(path, &older).unwrap();
            assert!(!file.exists());
            repair_all(&root);
            assert!(!file.path().exists());
        }
    }

    #[test]
    fn a_file_with_no_seal_stays_as_it_is_and_gets_its_copies() {
        let dir = tempfile::tempdir().unwrap();
        let root = HostRoot::new(dir.path());
        let file = StoredFile::persistent(&root, "definitions.v1/a.toml");
        files::replace(file.path(), b"a = 1\nb = 2\n").unwrap();
        assert_eq!((find_damage(&root), repair_all(&root)), (vec![], vec![]));
        assert_eq!(fs::read(file.path()).unwrap(), b"a = 1\nb = 2\n");
        fs::write(file.path(), b"a = 1\n").unwrap();
        assert_eq!(file.read().unwrap().unwrap(), "a = 1\nb = 2\n");
    }
}
