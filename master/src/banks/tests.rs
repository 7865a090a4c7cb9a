//! What the simulation does not judge: receipts, stand-ins, pins and the merging of answers.

use brine_common::clock::Timestamp;
use brine_wire::StoreId;
use brine_wire::banks::{Page, Pick, Query, Version, slot_of};
use brine_wire::cluster::{FoundingId, Lineage, Roll, Seat};

use super::pins::Purpose;
use super::reading::combine;
use super::replica::Replica;
use super::simulation::node::{KEEP, Node};
use super::{Change, Copies, Receipt};
use crate::cluster::Route;

const NOW: Timestamp = Timestamp(1 << 50);
const JOB: &[u8] = b"job";

fn roll(index: u64, members: u8) -> Roll {
    let seat =
        |n| Seat { member: format!("m{n}").parse().unwrap(), address: "".into(), voter: true };
    let lineage = Lineage { founding: FoundingId([0; 16]), era: 0, draw: 0 };
    Roll { lineage, index, seats: (0..members).map(|n| (StoreId([n; 16]), seat(n))).collect() }
}

/// Three members of a ring with two replicas: the owners of `JOB`, and then the other.
fn ring() -> [Node; 3] {
    let start = |n| Node::start((StoreId([n; 16]), roll(1, 3)), Vec::new(), (Route::Ring, 2), 0);
    let mut nodes = [0, 1, 2].map(start);
    nodes.sort_by_key(|node| !node.replica.placement().owns(slot_of(JOB)));
    nodes
}

fn store(replica: &Replica) -> StoreId {
    replica.placement().own
}

fn put(replica: &Replica, keys: &[u8], now: Timestamp) -> Receipt {
    let changes = keys.iter().map(|key| Change::put(JOB, &[*key], vec![*key]));
    replica.write(changes.collect(), now).unwrap()
}

/// Returns whether there was a batch.
fn feed(from: &Replica, to: &Replica) -> bool {
    let Some(batch) = from.batch(store(to)).unwrap() else { return false };
    to.merge(&batch.parcels, NOW).unwrap();
    from.feed.send_modify(|feed| feed.confirm(store(to), batch.through));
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
fn a_write_goes_to_its_owners_in_batches_and_is_not_sent_on() {
    let [one, two, writer] = ring().map(|node| node.replica);
    writer.set_reach(&[store(&one), store(&two)].into());
    one.set_reach(&[store(&two), store(&writer)].into());
    let receipt = put(&writer, &[5, 4, 3, 2, 1], NOW);
    let verdicts =
        || [Copies::One, Copies::All].map(|it| writer.feed.borrow().verdict(&receipt, it));

    assert!(feed(&writer, &one));
    assert_eq!(verdicts(), [None, None]);
    assert!(feed(&writer, &one) && !feed(&writer, &one) && !feed(&one, &two));
    assert_eq!((verdicts(), keys(&one, 2, 4)), ([Some(true), None], vec![2, 3, 4]));
    writer.set_reach(&[store(&one)].into());
    assert_eq!(verdicts(), [Some(true); 2]);
}

#[test]
fn a_stand_in_is_fed_only_while_an_owner_is_away() {
    let [writer, owner, other] = ring().map(|node| node.replica);
    let verdict = |receipt| writer.feed.borrow().verdict(receipt, Copies::One);
    let unsent = put(&writer, &[1], NOW);
    assert_eq!(verdict(&unsent), Some(false));

    writer.set_reach(&[store(&owner), store(&other)].into());
    let lost = put(&writer, &[2], NOW);
    writer.set_reach(&[store(&other)].into());
    let diverted = put(&writer, &[3], NOW);
    assert!(feed(&writer, &other));
    assert_eq!((keys(&other, 0, 9), verdict(&diverted)), (vec![3], Some(true)));

    writer.set_reach(&[store(&owner), store(&other)].into());
    put(&writer, &[4], NOW);
    assert!(feed(&writer, &owner) && !feed(&writer, &other));
    assert_eq!(verdict(&lost), Some(false));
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
            (replica.pin(JOB, purpose), Timestamp(now.0 + 2 * KEEP.as_micros() as u64));
        put(&replica, &[1], now);
        replica.expire(later).unwrap();
        assert_eq!(keys(&replica, 0, 9), [1]);
        drop(pin);
        replica.expire(later).unwrap();
        !keys(&replica, 0, 9).is_empty()
    };
    assert!(!outlasts(Purpose::Reading, NOW));
    assert!(outlasts(Purpose::Writing, NOW));
}

#[test]
fn nothing_is_handed_over_until_the_member_that_is_leaving_has_gone() {
    let [one, two, mut heir] = ring();
    put(&heir.replica, &[1], NOW);
    let stays = |heir: &Replica, now| {
        let owners = [store(&one.replica), store(&two.replica)];
        heir.set_reach(&owners.into());
        for owner in owners {
            heir.survey(owner, heir.placement().id, heir.store.read(|it| it.sums()).unwrap())
                .unwrap();
        }
        heir.hand_over(now).unwrap();
        !keys(heir, 0, 9).is_empty()
    };
    heir.replica.begin_inheriting(store(&one.replica), NOW);
    heir.hear_of(&roll(2, 3));
    assert!(stays(&heir.replica, NOW));
    assert!(!stays(&heir.replica, Timestamp(NOW.0 * 2)));
}

#[test]
fn pages_from_several_masters_merge_as_stores_do_and_end_with_the_shortest() {
    let [one, two, _] = ring().map(|node| node.replica);
    let put = |group: &str, version| {
        Change::put_at(group.as_bytes(), b"key", Version(0, version), vec![version as u8])
    };
    one.write(vec![put("a", 1), put("b", 2), put("c", 1), put("d", 1)], NOW).unwrap();
    two.write(vec![put("a", 2), Change::delete(b"b", Version(0, 2)), put("e", 1)], NOW).unwrap();
    let pages = || -> Vec<Page> {
        let pick = Pick { key: b"key".to_vec().into(), from: Default::default(), among: None };
        let asked = [(&one, false), (&one, true), (&two, false), (&two, true)];
        let page = |(replica, owned): (&Replica, _)| {
            replica
                .page(replica.placement().id, &Query::Pick { pick: pick.clone(), owned })
                .unwrap()
        };
        asked.map(page).into()
    };
    let picked = combine(pages(), NOW);
    let rows = Vec::from_iter(picked.rows.iter().map(|(group, row)| (group[0], row.value[0])));
    assert_eq!((rows, picked.next.unwrap()[0]), (vec![(b'a', 2), (b'c', 1)], b'd'));
    assert!(combine(pages(), Timestamp(NOW.0 + 1)).rows.is_empty());
}
