//! Finds the files that a template may import or include, without rendering it.

use std::collections::BTreeSet;
use std::path::Path;

use crate::tree::TreePath;

/// The paths that the quoted texts in a template's tags may stand for. A text such as `./a` or
/// `/a` may be relative, or the end of a computed path, so it counts in every directory above the
/// files in `near`. Most of the paths do not exist.
pub fn possible_files(source: &str, near: &[&TreePath]) -> BTreeSet<TreePath> {
    let directories = near.iter().flat_map(|file| Path::new(file.dir()).ancestors());
    let directories = BTreeSet::from_iter(directories.filter_map(Path::to_str));
    let mut found = BTreeSet::new();
    for tag in tags(source, "{%", "%}").chain(tags(source, "{{", "}}")) {
        let loads = ["import", "include", "extends"].iter().any(|word| tag.contains(word));
        for text in quoted(tag).filter(|text| loads || text.contains('.')) {
            let name = ["salt://", "%s", "{}"]
                .iter()
                .fold(text, |it, prefix| it.strip_prefix(prefix).unwrap_or(it));
            found.extend(TreePath::new(name));
            if name.starts_with(['.', '/']) {
                let inside = |directory: &&str| TreePath::new(&format!("{directory}/{name}")).ok();
                found.extend(directories.iter().filter_map(inside));
            }
        }
    }
    found.retain(|path| !path.as_str().is_empty());
    found
}

fn tags<'a>(source: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    source.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0))
}

fn quoted(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let start = rest.find(['"', '\''])?;
        let (text, after) = rest[start + 1..].split_once(&rest[start..=start])?;
        rest = after;
        Some(text)
    })
}
