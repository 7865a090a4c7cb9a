//! Reads what `apt-cache policy NAME...` prints.

use crate::system::packages::{Offer, OfferedVersion};

/// The name of a package of a foreign architecture ends in that architecture.
pub(super) fn parse(text: &str) -> Vec<Offer> {
    let mut offers: Vec<Offer> = Vec::new();
    // A version that is neither installed nor in a repository is that of settings that were left.
    let mut unconfirmed = None;
    for line in text.lines() {
        let indent = line.len() - line.trim_start_matches([' ', '*']).len();
        let words = Vec::from_iter(line[indent..].split(' '));
        match (indent, &words[..], offers.last_mut()) {
            (0, [name], _) => {
                offers.push(Offer { name: name.trim_end_matches(':').into(), ..Offer::default() });
            }
            (2, ["Candidate:", version], Some(offer)) if *version != "(none)" => {
                offer.candidate = Some((*version).into());
            }
            // A note such as `(phased 10%)` may follow.
            (5, [version, priority, ..], Some(offer)) => {
                let version = (*version).into();
                let priority = priority.parse().unwrap_or_default();
                unconfirmed = Some(OfferedVersion { version, priority });
                if line.starts_with(" ***") {
                    offer.versions.extend(unconfirmed.take());
                }
            }
            (6.., [_priority, source, ..], Some(offer)) if !source.starts_with('/') => {
                offer.versions.extend(unconfirmed.take());
            }
            _ => {}
        }
    }
    offers
}
