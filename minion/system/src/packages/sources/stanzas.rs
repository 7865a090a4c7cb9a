//! Reads a `.sources` file, which has stanzas in the deb822 format, and removes or disables them.

use std::collections::BTreeMap;

use super::RepoEntry;

/// The values that apt treats as false, ignoring case.
const FALSE_VALUES: [&str; 6] = ["no", "false", "off", "without", "disable", "0"];

/// The fields whose option in a one-line entry has another name.
const OPTIONS: [(&str, &str); 3] =
    [("architectures", "arch"), ("languages", "lang"), ("targets", "target")];

/// The words of each field, by its name in lower case.
type Stanza<'a> = BTreeMap<String, Vec<&'a str>>;

/// An entry for each type, URI and suite of each stanza that is enabled.
pub(super) fn entries(text: &str) -> Vec<RepoEntry> {
    let mut entries = Vec::new();
    for mut stanza in stanzas(text) {
        let [enabled, kinds, uris, suites, components] =
            ["enabled", "types", "uris", "suites", "components"]
                .map(|name| stanza.remove(name).unwrap_or_default());
        if FALSE_VALUES.contains(&enabled.join(" ").to_ascii_lowercase().as_str()) {
            continue;
        }
        let options = stanza.iter().map(|(field, words)| {
            let members = words.iter().flat_map(|it| it.split(',')).filter(|it| !it.is_empty());
            (option_name(field), Vec::from_iter(members).join(","))
        });
        let options = BTreeMap::from_iter(options);
        for (kind, uri) in kinds.iter().flat_map(|kind| uris.iter().map(move |uri| (kind, uri))) {
            entries.extend(suites.iter().map(|suite| RepoEntry {
                disabled: false,
                kind: kind.to_string(),
                options: options.clone(),
                uri: uri.to_string(),
                suite: suite.to_string(),
                components: components.iter().map(|it| it.to_string()).collect(),
                comment: String::new(),
            }));
        }
    }
    entries
}

/// Removes, or with `disables` disables, each stanza whose entries `is_unwanted` accepts. Comments
/// and the other stanzas keep their bytes.
pub(super) fn retire(
    bytes: &[u8],
    disables: bool,
    is_unwanted: &dyn Fn(&RepoEntry) -> bool,
) -> Vec<u8> {
    let is_empty = |line: &[u8]| line == b"\n" || line == b"\r\n";
    let lines = Vec::from_iter(bytes.split_inclusive(|it| *it == b'\n'));
    let mut new = Vec::new();
    for stanza in lines.split_inclusive(|line| is_empty(line)) {
        let text = stanza.concat();
        let found = entries(&String::from_utf8_lossy(&text));
        if found.is_empty() || !found.iter().all(is_unwanted) {
            new.extend(text);
        } else if disables {
            new.extend(disabled(stanza));
        } else if stanza.iter().any(|line| line.starts_with(b"#")) {
            let kept = stanza.iter().filter(|line| line.starts_with(b"#") || is_empty(line));
            kept.for_each(|line| new.extend_from_slice(line));
        }
    }
    if new != bytes && new.trim_ascii().is_empty() { Vec::new() } else { new }
}

/// The lines of a stanza, with `Enabled: no` as the first field and no other `Enabled`.
fn disabled(stanza: &[&[u8]]) -> Vec<u8> {
    let (mut new, mut is_added, mut is_in_enabled) = (Vec::new(), false, false);
    for line in stanza {
        if !line.starts_with(b"#") && !line.starts_with(b" ") && !line.starts_with(b"\t") {
            if !std::mem::replace(&mut is_added, true) {
                let ending = if line.ends_with(b"\r\n") { "\r\n" } else { "\n" };
                new.extend(format!("Enabled: no{ending}").bytes());
            }
            let name = line.split(|it| *it == b':').next().unwrap_or_default();
            is_in_enabled = name.trim_ascii().eq_ignore_ascii_case(b"enabled");
        }
        if !is_in_enabled || line.starts_with(b"#") {
            new.extend_from_slice(line);
        }
    }
    new
}

/// Parses stanzas as apt does: only an empty line ends one, and the last of two fields with the
/// same name wins.
fn stanzas(text: &str) -> Vec<Stanza<'_>> {
    let (mut all, mut stanza, mut field) = (Vec::new(), Stanza::new(), String::new());
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        if line.is_empty() {
            all.push(std::mem::take(&mut stanza));
        } else if line.starts_with([' ', '\t']) {
            if let Some(words) = stanza.get_mut(&field) {
                words.extend(line.split_ascii_whitespace());
            }
        } else if let Some((name, value)) = line.split_once(':') {
            field = name.trim_end().to_ascii_lowercase();
            stanza.insert(field.clone(), value.split_ascii_whitespace().collect());
        }
    }
    all.push(stanza);
    all
}

fn option_name(field: &str) -> String {
    let renamed = OPTIONS.iter().find_map(|(long, short)| match field.strip_prefix(long)? {
        "" => Some(short.to_string()),
        "-add" => Some(format!("{short}+")),
        "-remove" => Some(format!("{short}-")),
        _ => None,
    });
    renamed.unwrap_or_else(|| field.into())
}
