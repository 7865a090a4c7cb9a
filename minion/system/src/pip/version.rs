//! Python's versions and version specifiers, as PEP 440 defines them.

use std::cmp::Ordering;

/// The fields are in the order in which they are compared.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    epoch: u64,
    /// Without trailing zeros.
    release: Vec<u64>,
    stage: Stage,
    post: Option<u64>,
    /// `u64::MAX` if it is not a development release, which sorts after those.
    dev: u64,
    local: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// A development release with no other suffix.
    Development,
    Alpha(u64),
    Beta(u64),
    Candidate(u64),
    Final,
}

const SEPARATORS: [char; 3] = ['.', '-', '_'];

/// Takes a number from the start of `rest`.
fn number(rest: &mut &str) -> Option<u64> {
    let (digits, tail) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    digits.parse().ok().inspect(|_| *rest = tail)
}

/// Takes one of `labels` and its number, which defaults to 0, from the start of `rest`.
fn suffix(rest: &mut &str, labels: &[&str]) -> Option<u64> {
    let start = rest.strip_prefix(SEPARATORS).unwrap_or(rest);
    *rest = labels.iter().find_map(|label| start.strip_prefix(label))?;
    let mut after = rest.strip_prefix(SEPARATORS).unwrap_or(rest);
    Some(number(&mut after).inspect(|_| *rest = after).unwrap_or(0))
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        Self::with_length(text).map(|(version, _)| version)
    }

    /// Also returns how many numbers the release was written with.
    fn with_length(text: &str) -> Option<(Self, usize)> {
        let text = text.trim().trim_start_matches(['v', 'V']).to_lowercase();
        let (public, local) = text.split_once('+').unwrap_or((&text, ""));
        let (epoch, mut rest) = public.split_once('!').unwrap_or(("0", public));
        let mut release = vec![number(&mut rest)?];
        while let Some(mut after) = rest.strip_prefix('.')
            && let Some(part) = number(&mut after)
        {
            release.push(part);
            rest = after;
        }
        let length = release.len();
        while release.pop_if(|part| *part == 0).is_some() {}
        let pre = suffix(&mut rest, &["alpha", "a"])
            .map(Stage::Alpha)
            .or_else(|| suffix(&mut rest, &["beta", "b"]).map(Stage::Beta))
            .or_else(|| suffix(&mut rest, &["rc", "c", "preview", "pre"]).map(Stage::Candidate));
        let post = suffix(&mut rest, &["post", "rev", "r"]).or_else(|| {
            let mut after = rest.strip_prefix('-')?;
            number(&mut after).inspect(|_| rest = after)
        });
        let dev = suffix(&mut rest, &["dev"]);
        let stage = pre.unwrap_or(if dev.is_some() && post.is_none() {
            Stage::Development
        } else {
            Stage::Final
        });
        let (dev, local) = (dev.unwrap_or(u64::MAX), local.replace(SEPARATORS, "."));
        let version = Self { epoch: epoch.parse().ok()?, release, stage, post, dev, local };
        rest.is_empty().then_some((version, length))
    }

    pub fn is_prerelease(&self) -> bool {
        self.stage != Stage::Final || self.dev != u64::MAX
    }

    /// Whether it is a release, or a pre-release of a kind whose flag is set.
    pub fn is_among(&self, alpha: bool, beta: bool, candidate: bool) -> bool {
        match self.stage {
            Stage::Alpha(_) => alpha,
            Stage::Beta(_) => beta,
            Stage::Candidate(_) => candidate,
            Stage::Development | Stage::Final => true,
        }
    }

    fn shares_prefix(&self, other: &Self, length: usize) -> bool {
        let part = |version: &Self, index| version.release.get(index).copied().unwrap_or(0_u64);
        self.epoch == other.epoch
            && (0..length).all(|index: usize| part(self, index) == part(other, index))
    }
}

/// Whether `version` satisfies one clause, such as `>=1.2`. `None` if either cannot be parsed.
pub(super) fn satisfies(version: &str, clause: &str) -> Option<bool> {
    let (operator, wanted) = clause.split_at(clause.find(|c| !"<>=!~".contains(c))?);
    if operator == "===" {
        return Some(version.eq_ignore_ascii_case(wanted.trim()));
    }
    let prefix = wanted.strip_suffix(".*");
    let (wanted, length) = Version::with_length(prefix.unwrap_or(wanted))?;
    let mut found = Version::parse(version)?;
    if wanted.local.is_empty() {
        found.local.clear();
    }
    let order = found.cmp(&wanted);
    let is_equal =
        if prefix.is_some() { found.shares_prefix(&wanted, length) } else { order.is_eq() };
    let is_same_release = (found.epoch, &found.release) == (wanted.epoch, &wanted.release);
    Some(match (operator, order) {
        ("==", _) => is_equal,
        ("!=", _) => !is_equal,
        (">=", _) => order.is_ge(),
        ("<=", _) => order.is_le(),
        ("~=", _) => order.is_ge() && found.shares_prefix(&wanted, length - 1),
        // `<2` does not allow 2.0rc1, and `>2` does not allow 2.0.post1.
        ("<", Ordering::Less) => {
            !is_same_release || !found.is_prerelease() || wanted.is_prerelease()
        }
        (">", Ordering::Greater) => {
            !is_same_release || found.post.is_none() || wanted.post.is_some()
        }
        ("<" | ">", _) => false,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_sort_and_match_as_in_pip() {
        let sorted = "0.9 1.0.dev1 1.0a1.dev2 1.0a1 1.0-beta.2 1.0rc1 v1 1.0+local 1.0-1 1.0.post2 1.2 1.10 1!0";
        let sorted = Vec::from_iter(sorted.split(' ').map(|it| Version::parse(it).unwrap()));
        assert!(sorted.is_sorted_by(|a, b| a < b));
        for (version, allowed, refused) in [
            (
                "1.4.0",
                "==1.4 ==1.* ==1.4.0.* ~=1.2 ~=1.4.0 <1.10 !=1.5.* ===1.4.0",
                "~=1.2.0 !=1.* >1.4 ===1.4",
            ),
            ("2.0rc1", ">=1 <2.0rc2 ==2.0c1", "<2 >=2"),
            ("2.0.post1", ">=2 >2.0.post0", ">2 ==2"),
            ("2.0+cpu", "==2 ==2+cpu <=2", "==2+gpu >2"),
        ] {
            for (clauses, expected) in [(allowed, true), (refused, false)] {
                for clause in clauses.split(' ') {
                    assert_eq!(satisfies(version, clause), Some(expected), "{version} {clause}");
                }
            }
        }
        assert_eq!([satisfies("1", "=1"), satisfies("1", "==x"), satisfies("x", ">1")], [None; 3]);
    }
}
