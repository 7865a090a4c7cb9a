//! systemd's unit files and links, as they are on disk. Nothing here needs a running systemd.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::unit_name::UnitName;

pub(super) const PERSISTENT: &str = "/etc/systemd/system";
pub(super) const RUNTIME: &str = "/run/systemd/system";
const GENERATED: &str = "/run/systemd/generator";
const TRANSIENT: &str = "/run/systemd/transient";

/// The unit search path from systemd.unit(5). An earlier directory overrides a later one.
const SEARCH_PATH: [&str; 13] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    TRANSIENT,
    "/run/systemd/generator.early",
    PERSISTENT,
    "/etc/systemd/system.attached",
    RUNTIME,
    "/run/systemd/system.attached",
    GENERATED,
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
];

/// Paths whose modification time is no later than systemd's last load of the unit files. The first
/// exists since systemd 250. The second is recreated on each reload, unless it would be empty.
const LOAD_MARKERS: [&str; 2] = ["/run/systemd/systemd-units-load", GENERATED];

const MAX_ALIAS_DEPTH: usize = 8;

/// Whether any unit file, drop-in or link may have changed since systemd read them.
///
/// systemd's own `NeedDaemonReload` misses a file that overrides another, new directories of
/// drop-ins, and a file that was replaced by one with an earlier time of modification.
pub(super) fn changed_since_load() -> bool {
    let marker = LOAD_MARKERS.iter().find_map(|path| fs::metadata(path).ok());
    // A marker from the future means that the clock was set back.
    let Some(marker) = marker.filter(|it| it.modified().is_ok_and(|time| time.elapsed().is_ok()))
    else {
        return true;
    };
    let is_newer = |path: &Path| {
        let mut link_and_target = fs::symlink_metadata(path).into_iter().chain(fs::metadata(path));
        link_and_target
            .any(|it| (it.ctime(), it.ctime_nsec()) >= (marker.mtime(), marker.mtime_nsec()))
    };
    let has_changed = |path: PathBuf| is_newer(&path) || entries(&path).any(|it| is_newer(&it));
    let mut directories =
        search_path().filter(|it| !is_generated(it) && *it != Path::new(TRANSIENT));
    directories.any(|directory| is_newer(directory) || entries(directory).any(has_changed))
}

/// Whether `path` is a dangling symlink or resolves outside the search path. A symlink or directory
/// along the way may then have been replaced, which the file's timestamps do not show.
pub(super) fn leaves_search_path(path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return true };
    !is_mask(path) && !search_path().flat_map(Path::canonicalize).any(|it| real.starts_with(it))
}

/// Resolves an alias to its unit. Any other name is returned unchanged.
pub(super) fn resolve(name: &UnitName) -> UnitName {
    let targets = std::iter::successors(Some(name.clone()), alias_target);
    targets.take(MAX_ALIAS_DEPTH).last().unwrap_or_else(|| name.clone())
}

fn alias_target(name: &UnitName) -> Option<UnitName> {
    let target = link_target(&files(name).next()?).filter(|target| is_in_search_path(target))?;
    let target = UnitName::of_file(&target)?.with_instance(name.instance().unwrap_or_default());
    Some(target).filter(|target| target != name)
}

/// The files of a unit and then those of its template, in the order in which systemd prefers them.
pub(super) fn files(name: &UnitName) -> impl Iterator<Item = PathBuf> {
    let paths = name.and_template().flat_map(|name| search_path().map(move |it| it.join(&*name)));
    paths.filter(|path| path.symlink_metadata().is_ok())
}

/// The file that defines a unit, or would without a mask.
pub(super) fn definition(name: &UnitName) -> Option<PathBuf> {
    files(name).find(|path| path.exists() && !is_mask(path))
}

/// A unit's drop-in files, in the order in which they apply.
pub(super) fn drop_ins(name: &UnitName) -> Vec<PathBuf> {
    let mut by_name = BTreeMap::new();
    for name in name.and_template() {
        let all = search_path().flat_map(|directory| entries(&directory.join(format!("{name}.d"))));
        for path in all.filter(|path| path.extension() == Some("conf".as_ref())) {
            by_name.entry(path.file_name().map(ToOwned::to_owned)).or_insert(path);
        }
    }
    by_name.into_values().collect()
}

/// The links by which other units start this one, or any instance of it if it is a template.
pub(super) fn dependency_links(name: &UnitName) -> Vec<PathBuf> {
    let holds_dependencies = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| ["wants", "requires", "upholds"].iter().any(|it| end == *it))
    };
    let directories = search_path().flat_map(entries).filter(holds_dependencies);
    let mut links = Vec::from_iter(directories.flat_map(|it| entries(&it)).filter(|link| {
        UnitName::of_file(link)
            .is_some_and(|linked| resolve(&linked).and_template().any(|it| it == *name))
    }));
    // A symlink to /dev/null cancels the symlinks of the same name for the same unit.
    let key = |link: &Path| PathBuf::from_iter(link.iter().rev().take(2));
    let cancelled = Vec::from_iter(links.iter().filter(|link| is_mask(link)).map(|link| key(link)));
    links.retain(|link| !cancelled.contains(&key(link)));
    links
}

pub(super) fn is_mask(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| real == Path::new("/dev/null"))
        || path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
}

pub(super) fn is_generated(path: &Path) -> bool {
    path.to_string_lossy().starts_with(GENERATED)
}

/// Whether `path` is in a directory where `systemctl` creates and removes symlinks.
pub(super) fn is_local(path: &Path) -> bool {
    path.starts_with(PERSISTENT) || path.starts_with(RUNTIME)
}

pub(super) fn is_in_search_path(file: &Path) -> bool {
    let parent = file.parent().and_then(|parent| parent.canonicalize().ok());
    parent.is_some() && search_path().any(|directory| directory.canonicalize().ok() == parent)
}

pub(super) fn link_target(link: &Path) -> Option<PathBuf> {
    Some(link.parent()?.join(fs::read_link(link).ok()?))
}

/// Lists a directory. Yields nothing if it cannot be read.
pub(super) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn search_path() -> impl Iterator<Item = &'static Path> {
    SEARCH_PATH.into_iter().map(Path::new)
}
