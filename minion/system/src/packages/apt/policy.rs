//! Parses the output of `apt-cache policy NAME...`.

use crate::packages::{AvailableVersion, Candidate};

/// A foreign-architecture package has the architecture at the end of its name.
pub(super) fn parse(text: &str) -> Vec<Candidate> {
    let mut candidates: Vec<Candidate> = Vec::new();
    // Skip a version that is neither installed nor in a repository: it belongs to leftover
    // configuration files.
    let mut unconfirmed = None;
    for line in text.lines() {
        let indent = line.len() - line.trim_start_matches([' ', '*']).len();
        let words = Vec::from_iter(line[indent..].split(' '));
        match (indent, &words[..], candidates.last_mut()) {
            (0, [name], _) => {
                candidates.push(Candidate {
                    name: name.trim_end_matches(':').into(),
                    ..Candidate::default()
                });
            }
            (2, ["Candidate:", version], Some(candidate)) if *version != "(none)" => {
                candidate.preferred = Some((*version).into());
            }
            // A note such as `(phased 10%)` may follow.
            (5, [version, priority, ..], Some(candidate)) => {
                let version = (*version).into();
                let priority = priority.parse().unwrap_or_default();
                unconfirmed = Some(AvailableVersion { version, priority });
                if line.starts_with(" ***") {
                    candidate.versions.extend(unconfirmed.take());
                }
            }
            (6.., [_priority, source, ..], Some(candidate)) if !source.starts_with('/') => {
                candidate.versions.extend(unconfirmed.take());
            }
            _ => {}
        }
    }
    candidates
}
