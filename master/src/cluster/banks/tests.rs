//! Tests of what the simulation does not check: receipts, substitute recipients, pins and page
//! merging.

use brine_runtime::clock::Timestamp;
use brine_wire::peer::banks::{BankPage, BankQuery, Pick, Version, slot_of};
use brine_wire::peer::cluster::{Incarnation, MemberInfo, MemberList};
use brine_wire::{BootstrapId, StoreId};

use super::pins::PinPurpose;
use super::read::merge_pages;
use super::replica::Replica;
use super::simulation::node::{Node, RETENTION};
use super::{Change, Copies, Receipt};
use crate::cluster::membership::Route;

const NOW: Timestamp = Timestamp(1 << 50);
const JOB: &[u8] = b"job";

fn member_list(index: u64, members: u8) -> MemberList {
    let member_info = |n| MemberInfo {
        member: format!("m{n}").parse().unwrap(),
        address: "".into(),
        voter: true,
    };
    let incarnation = Incarnation { bootstrap_id: BootstrapId([0; 16]), era: 0, nonce: 0 };
    MemberList {
        incarnation,
        index,
        members: (0..members).map(|n| (StoreId([n; 16]), member_info(n))).collect(),
    }
}

/// A ring of three members with two replicas. The two owners of `JOB` come first.
fn ring() -> [Node; 3] {
    let start =
        |n| Node::start((StoreId([n; 16]), member_list(1, 3)), Vec::new(), (Route::Ring, 2), 0);
    let mut nodes = [0, 1, 2].map(start);
    nodes.sort_by_key(|node| !node.replica.placement().owns(slot_of(JOB)));
    nodes
}

fn store(replica: &Replica) -> StoreId {
    replica.placement().local
}

fn put(replica: &Replica, keys: &[u8], now: Timestamp) -> Receipt {
    let changes = keys.iter().map(|key| Change::put(JOB, &[*key], vec![*key]));
    replica.write(changes.collect(), now).unwrap()
}

/// Delivers one batch. Returns false if none was queued.
fn feed(from: &Replica, to: &Replica) -> bool {
    let Some(batch) = from.batch(store(to)).unwrap() else { return false };
    to.merge(&batch.batches, NOW).unwrap();
    from.feed.send_modify(|feed| feed.ack(store(to), batch.through));
    true
}

fn keys(replica: &Replica, first: u8, last: u8) -> Vec<u8> {
    let mut keys = Vec::new();
    let visit = |key: &[u8], _: &[u8]| {
        keys.extend(key);
        Ok(true)
    };
    replica.store.read(|snapshot| snapshot.range(JOB, (&[first], &[last]), visit)).unwrap();
    keys
}

#[test]
fn a_write_goes_to_its_owners_in_batches_and_is_not_forwarded() {
    let [one, two, writer] = ring().map(|node| node.replica);
    writer.set_reachable(&[store(&one), store(&two)].into());
    one.set_reachable(&[store(&two), store(&writer)].into());
    let receipt = put(&writer, &[5, 4, 3, 2, 1], NOW);
    let statuses =
        || [Copies::One, Copies::All].map(|it| writer.feed.borrow().is_replicated(&receipt, it));

    assert!(feed(&writer, &one));
    assert_eq!(statuses(), [None, None]);
    assert!(feed(&writer, &one) && !feed(&writer, &one) && !feed(&one, &two));
    assert_eq!((statuses(), keys(&one, 2, 4)), ([Some(true), None], vec![2, 3, 4]));
    writer.set_reachable(&[store(&one)].into());
    assert_eq!(statuses(), [Some(true); 2]);
}

#[test]
fn a_substitute_gets_writes_only_while_an_owner_is_unreachable() {
    let [writer, owner, other] = ring().map(|node| node.replica);
    let status = |receipt| writer.feed.borrow().is_replicated(receipt, Copies::One);
    let unsent = put(&writer, &[1], NOW);
    assert_eq!(status(&unsent), Some(false));

    writer.set_reachable(&[store(&owner), store(&other)].into());
    let lost = put(&writer, &[2], NOW);
    writer.set_reachable(&[store(&other)].into());
    let diverted = put(&writer, &[3], NOW);
    assert!(feed(&writer, &other));
    assert_eq!((keys(&other, 0, 9), status(&diverted)), (vec![3], Some(true)));

    writer.set_reachable(&[store(&owner), store(&other)].into());
    put(&writer, &[4], NOW);
    assert!(feed(&writer, &owner) && !feed(&writer, &other));
    assert_eq!(status(&lost), Some(false));
}

#[test]
fn a_later_put_wins_though_the_clock_went_back() {
    let [replica, ..] = ring().map(|node| node.replica);
    put(&replica, &[1], NOW);
    replica.write(vec![Change::put(JOB, &[1], vec![2])], Timestamp(1)).unwrap();
    assert_eq!(replica.store.read(|it| it.get(JOB, &[1])).unwrap(), Some(vec![2]));
}

#[test]
fn a_group_that_is_being_written_is_renewed_and_one_that_is_being_read_only_stays() {
    let [replica, ..] = ring().map(|node| node.replica);
    let outlasts = |purpose, now: Timestamp| {
        let (pin, later) =
            (replica.pin(JOB, purpose), Timestamp(now.0 + 2 * RETENTION.as_micros() as u64));
        put(&replica, &[1], now);
        replica.expire(later).unwrap();
        assert_eq!(keys(&replica, 0, 9), [1]);
        drop(pin);
        replica.expire(later).unwrap();
        !keys(&replica, 0, 9).is_empty()
    };
    assert!(!outlasts(PinPurpose::Reading, NOW));
    assert!(outlasts(PinPurpose::Writing, NOW));
}

#[test]
fn nothing_is_handed_off_until_the_leaving_member_is_removed() {
    let [one, two, mut successor] = ring();
    put(&successor.replica, &[1], NOW);
    let stays = |successor: &Replica, now| {
        let owners = [store(&one.replica), store(&two.replica)];
        successor.set_reachable(&owners.into());
        for owner in owners {
            successor
                .digest(
                    owner,
                    successor.placement().id,
                    successor.store.read(|it| it.checksums()).unwrap(),
                )
                .unwrap();
        }
        successor.hand_off(now).unwrap();
        !keys(successor, 0, 9).is_empty()
    };
    successor.replica.begin_takeover(store(&one.replica), NOW);
    successor.set_member_list(&member_list(2, 3));
    assert!(stays(&successor.replica, NOW));
    assert!(!stays(&successor.replica, Timestamp(NOW.0 * 2)));
}

#[test]
fn pages_from_several_masters_merge_as_stores_do_and_end_with_the_shortest() {
    let [one, two, _] = ring().map(|node| node.replica);
    let put = |group: &str, version| {
        Change::put_at(group.as_bytes(), b"key", Version(0, version), vec![version as u8])
    };
    one.write(vec![put("a", 1), put("b", 2), put("c", 1), put("d", 1)], NOW).unwrap();
    two.write(vec![put("a", 2), Change::delete(b"b", Version(0, 2)), put("e", 1)], NOW).unwrap();
    let pages = || -> Vec<BankPage> {
        let pick = Pick { key: b"key".to_vec().into(), from: Default::default(), among: None };
        let asked = [(&one, false), (&one, true), (&two, false), (&two, true)];
        let page = |(replica, owned): (&Replica, _)| {
            replica
                .page(replica.placement().id, &BankQuery::Pick { pick: pick.clone(), owned })
                .unwrap()
        };
        asked.map(page).into()
    };
    let picked = merge_pages(pages(), NOW);
    let rows = Vec::from_iter(picked.rows.iter().map(|(group, row)| (group[0], row.value[0])));
    assert_eq!((rows, picked.next.unwrap()[0]), (vec![(b'a', 2), (b'c', 1)], b'd'));
    assert!(merge_pages(pages(), Timestamp(NOW.0 + 1)).rows.is_empty());
}
