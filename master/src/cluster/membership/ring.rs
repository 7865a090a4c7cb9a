//! Rendezvous hashing: each member gets a score for each key, and the highest scores own the key.
//!
//! A score depends only on the member's id and the key. So a join or a removal moves only that
//! member's keys, and a member that returns with an empty disk gets its old share.

use std::cmp::Reverse;

use brine_wire::MemberId;

/// The first `replicas` members in the key's order of preference, or all if there are fewer.
pub(crate) fn owners<'a>(
    key: &[u8],
    members: impl IntoIterator<Item = &'a MemberId>,
    replicas: usize,
) -> Vec<&'a MemberId> {
    let mut ranked = Vec::from_iter(members);
    ranked.sort_by_cached_key(|member| Reverse(score(key, member)));
    ranked.truncate(replicas);
    ranked
}

/// This must not change between releases. The zero separator is unambiguous because an id contains
/// no zero byte.
fn score(key: &[u8], member: &MemberId) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    hasher.update(member.as_str().as_bytes()).update(&[0]).update(key).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(count: usize) -> Vec<MemberId> {
        (1..=count).map(|n| format!("m{n}").parse().unwrap()).collect()
    }

    fn keys() -> impl Iterator<Item = [u8; 4]> {
        (0..2000_u32).map(u32::to_be_bytes)
    }

    #[test]
    fn five_members_with_two_replicas_each_own_about_two_fifths() {
        let members = members(5);
        let placed = Vec::from_iter(keys().flat_map(|key| owners(&key, &members, 2)));
        for member in &members {
            let share = placed.iter().filter(|owner| **owner == member).count();
            assert!((720..880).contains(&share), "{member} owns {share} of 2000");
        }
    }

    #[test]
    fn a_new_member_takes_its_share_and_nothing_else_moves() {
        let members = members(5);
        for key in keys() {
            let before = owners(&key, members[..4].iter().rev(), 2);
            let mut after = owners(&key, &members, 2);
            after.retain(|owner| **owner != members[4]);
            assert!(before.starts_with(&after));
        }
    }
}
