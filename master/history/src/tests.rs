//! Simulates members and readers, and checks the feed against the inventories that were registered.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};

use brine_wire::peer::history::{Entry, EntryId, Extent, HistoryBatch, StreamId};
use brine_wire::types::packed;
use brine_wire::value::{Map, Value, json};
use brine_wire::{
    Chunk, ChunkRef, Chunker, Epoch, Generation, Manifest, Record, Scope, ScopeVersion,
};
use fastrand::Rng;

use crate::{
    Counts, Cursor, CursorError, Diff, Draft, Log, Retention, Spill, TooEarly, Update, needs_rest,
};

type Records = Vec<(String, Value)>;
type State = BTreeMap<(Scope, String), Map>;

const FOREVER: Retention = Retention { age: u64::MAX / 2, bytes: u64::MAX };

fn scope(minion: &str) -> Scope {
    Scope { minion: minion.parse().unwrap(), rtype: "vm".parse().unwrap() }
}

#[derive(Default)]
struct World {
    now: u64,
    logs: Vec<Log>,
    bodies: HashMap<ChunkRef, Vec<u8>>,
    manifests: BTreeMap<EntryId, Manifest>,
    /// What each minion registered last.
    sources: BTreeMap<Scope, (ScopeVersion, Records)>,
    /// Every update so far, to explain a failure.
    trace: String,
    chunks_read: Cell<usize>,
}

#[derive(Clone, Default)]
struct Reader {
    cursor: String,
    state: State,
}

#[derive(Debug, PartialEq)]
enum Failure {
    Cursor(CursorError),
    Gap,
}

impl World {
    fn new(members: u32) -> Self {
        let logs = (1..=members).map(|stream| Log::new(StreamId(stream), Extent::default(), []));
        Self { now: 1000, logs: logs.collect(), ..Self::default() }
    }

    fn manifest(&mut self, scope: &Scope, records: &Records) -> Manifest {
        let mut chunker = Chunker::new(scope, 12);
        let mut sealed = Vec::from_iter(records.iter().filter_map(|(id, grains)| {
            chunker.push(Record { id, packed: &packed::pack(grains.as_object().unwrap()) }).unwrap()
        }));
        sealed.extend(chunker.finish());
        self.bodies.extend(sealed.iter().map(|chunk| (chunk.name, chunk.body.clone())));
        Manifest(sealed.iter().map(|chunk| chunk.name).collect())
    }

    fn read(&self, scope: &Scope, name: ChunkRef) -> anyhow::Result<Chunk> {
        self.chunks_read.set(self.chunks_read.get() + 1);
        Ok(Chunk::open(scope, name, &self.bodies[&name])?)
    }

    fn apply(&mut self, member: usize, update: Update) {
        self.manifests.extend(update.added.iter().map(|(entry, it)| (entry.id, it.clone())));
        if self.logs[member].is_changed_by(&update) {
            let describe = |it: &Entry| {
                let [own, previous] = [Some(it.version), it.previous]
                    .map(|it| it.map(|it| (it.epoch.0, it.generation.0 as i64)));
                format!(
                    "{} {}:{} {own:?}<{previous:?} {:?}",
                    it.scope.minion, it.id.stream.0, it.id.tick, it.base
                )
            };
            let added = Vec::from_iter(update.added.iter().map(|(it, _)| describe(it)));
            let rewritten = Vec::from_iter(update.rewritten.iter().map(describe));
            let removed = Vec::from_iter(update.removed.iter().map(|id| (id.stream.0, id.tick)));
            let floor = &update.extent.floor.0;
            self.trace += &format!("{member}: +{added:?} ~{rewritten:?} -{removed:?} {floor:?}\n");
        }
        self.logs[member].apply(update);
    }

    fn register(&mut self, member: usize, scope: &Scope, records: Records) {
        let manifest = self.manifest(scope, &records).hash();
        let last = self.sources.get(scope).map(|(version, _)| (version.epoch, version.generation));
        let (epoch, generation) = last.unwrap_or_default();
        let version = ScopeVersion { epoch, generation: generation.next(), manifest };
        self.sources.insert(scope.clone(), (version, records));
        self.reconcile(member, scope);
    }

    fn accept_again(&mut self, scope: &Scope) {
        if let Some((version, records)) = self.sources.get_mut(scope) {
            let (epoch, manifest) = (Epoch(version.epoch.0 + 1), Manifest::default().hash());
            *version = ScopeVersion { epoch, generation: Generation(0), manifest };
            records.clear();
        }
    }

    /// Does what a master does once it has the scope's current key and inventory.
    fn reconcile(&mut self, member: usize, scope: &Scope) {
        let Some((version, records)) = self.sources.get(scope).cloned() else { return };
        let manifest = self.manifest(scope, &records);
        self.now += 10;
        // The members' clocks differ.
        let mut draft = Draft::new(&self.logs[member], self.now + 25 * member as u64);
        if draft.latest(scope).is_some_and(|latest| latest.epoch < version.epoch) {
            draft.end_epoch(scope, 0);
        }
        draft.add(scope, version, 0, || manifest);
        let update = draft.finish();
        self.apply(member, update);
    }

    fn pull(&mut self, member: usize, from: usize, limit: usize) {
        let (mut after, peer) = (self.logs[member].extent().end.clone(), &self.logs[from]);
        let mut entries = Vec::new();
        while let Some(entry) = peer.first_after(&after).filter(|_| entries.len() < limit) {
            after.advance(entry.id);
            entries.push((entry.clone(), self.manifests[&entry.id].clone()));
        }
        let (extent, more) = (peer.extent().clone(), peer.first_after(&after).is_some());
        let batch = HistoryBatch { entries, extent, more };
        if needs_rest(&batch, &self.logs[member].extent().end) {
            return self.pull(member, from, usize::MAX);
        }
        let update = self.logs[member].merge(batch, self.now);
        self.apply(member, update);
    }

    fn trim(&mut self, member: usize, retention: Retention) {
        let update = self.logs[member].trim(self.now, retention, &|_| Vec::new()).update;
        self.apply(member, update);
    }

    fn converge(&mut self) {
        let members = self.logs.len();
        for round in 0..2 * members {
            (0..members).for_each(|peer| self.pull(round % members, peer, usize::MAX));
            for scope in Vec::from_iter(self.sources.keys().cloned()) {
                self.reconcile(round % members, &scope);
            }
        }
    }

    fn truth(&self) -> State {
        let records = self.sources.iter().flat_map(|(scope, (_, records))| {
            records.iter().map(move |(id, grains)| {
                let mut grains = grains.as_object().unwrap().clone();
                grains.insert("resource_id".to_owned(), id.as_str().into());
                ((scope.clone(), id.clone()), grains)
            })
        });
        records.collect()
    }

    /// Reads up to `limit` changes, and asserts that each follows from the reader's state.
    fn follow(&self, member: usize, reader: &mut Reader, limit: usize) -> Result<usize, Failure> {
        let (log, mut count) = (&self.logs[member], 0);
        let mut cursor: Cursor = reader.cursor.parse().unwrap();
        log.check(&cursor).map_err(Failure::Cursor)?;
        if log.gap_ahead(&cursor, &|_| true).is_some() {
            return Err(Failure::Gap);
        }
        let dir = std::env::temp_dir();
        while let Some(step) = log.next_step(&mut cursor, &|_| true) {
            if step.is_gap {
                return Err(Failure::Gap);
            }
            let (scope, mut index) = (&step.entry.scope, 0);
            let before = step.before.map(|id| self.manifests[&id].clone()).unwrap_or_default();
            let diff = Diff::between(&before, &self.manifests[&step.entry.id]);
            let read = |name| self.read(scope, name);
            let spill = Spill { dir: &dir, run_bytes: if limit % 8 == 1 { 300 } else { 1 << 20 } };
            diff.for_each(&scope.rtype, &read, spill, &mut |change| {
                index += 1;
                if index > step.read && count < limit {
                    let [before, after] = [change.before, change.after]
                        .map(|it| it.map(|it| it.grains(&scope.rtype)));
                    let key = (scope.clone(), change.id.to_owned());
                    let is_right = before != after && reader.state.remove(&key) == before;
                    assert!(is_right, "member {member} after {}:\n{}", reader.cursor, self.trace);
                    reader.state.extend(after.map(|after| (key, after)));
                    reader.cursor = step.within(index).to_string();
                    count += 1;
                }
                Ok(())
            })
            .unwrap();
            if count == limit {
                return Ok(count);
            }
            reader.cursor = step.to.to_string();
        }
        Ok(count)
    }

    fn reader(&self, member: usize) -> Reader {
        Reader {
            cursor: self.logs[member].cursor_at_oldest(self.now).to_string(),
            state: State::new(),
        }
    }
}

fn vms(count: usize, size: u64) -> Records {
    (0..count).map(|n| (format!("vm{n}"), json!({"size": size, "site": "oslo"}))).collect()
}

fn edit(rng: &mut Rng, mut records: Records) -> Records {
    match rng.u8(..10) {
        0 => records.clear(),
        1 => rng.shuffle(&mut records),
        _ => {
            for _ in 0..rng.usize(1..8) {
                let (id, size) = (format!("vm{}", rng.u8(..30)), rng.u8(..3));
                records.retain(|(other, _)| *other != id);
                let grains = match rng.u8(..4) {
                    0 => continue,
                    1 => json!({"site": "oslo", "size": size}),
                    _ => json!({"size": size, "site": "oslo"}),
                };
                records.insert(rng.usize(..=records.len()), (id, grains));
            }
        }
    }
    records
}

#[test]
fn a_replay_from_any_cursor_on_any_member_gives_the_inventory_or_is_refused() {
    let (mut replayed, mut refused) = (0, 0);
    for seed in 0..600 {
        let (rng, mut world) = (&mut Rng::with_seed(seed), World::new(3));
        let (is_trimmed, scopes) = (seed % 2 == 1, ["a", "b", "c"].map(scope));
        let mut readers = vec![world.reader(0)];
        for _ in 0..80 {
            let (member, scope) = (rng.usize(..3), &scopes[rng.usize(..3)]);
            match rng.u8(..20) {
                0..6 => {
                    let records = world.sources.get(scope).map(|it| it.1.clone());
                    world.register(member, scope, edit(rng, records.unwrap_or_default()));
                }
                6..12 => world.pull(member, rng.usize(..3), rng.usize(1..8)),
                12 => world.reconcile(member, scope),
                13 => world.accept_again(scope),
                14 if is_trimmed => {
                    world.trim(
                        member,
                        Retention { age: rng.u64(50..400), bytes: rng.u64(..100_000) },
                    );
                }
                14 => world.trim(member, FOREVER),
                _ => {
                    let mut reader = readers[rng.usize(..readers.len())].clone();
                    match world.follow(member, &mut reader, rng.usize(1..20)) {
                        Ok(_) => readers.push(reader),
                        Err(Failure::Cursor(CursorError::Unknown)) => {}
                        Err(failure) => assert!(is_trimmed, "seed {seed}: {failure:?}"),
                    }
                }
            }
        }
        world.converge();
        for mut reader in readers {
            match world.follow(rng.usize(..3), &mut reader, usize::MAX) {
                Ok(_) => {
                    assert!(reader.state == world.truth(), "seed {seed}");
                    replayed += usize::from(is_trimmed);
                }
                Err(failure) => {
                    assert!(is_trimmed, "seed {seed}: {failure:?}");
                    refused += 1;
                }
            }
        }
    }
    assert!(replayed > 50 && refused > 50, "{replayed} replayed and {refused} refused");
}

#[test]
fn a_member_that_was_away_gives_every_change_and_not_only_their_sum() {
    let mut world = World::new(2);
    (0..5).for_each(|size| world.register(0, &scope("a"), vms(1, size)));
    world.reconcile(1, &scope("a"));
    world.pull(1, 0, usize::MAX);
    assert_eq!(world.follow(1, &mut world.reader(1), usize::MAX), Ok(5));
}

#[test]
fn only_chunks_that_differ_are_read_and_order_is_no_change() {
    let (mut world, scope, dir) = (World::new(1), scope("a"), std::env::temp_dir());
    let mut count = |before: &Records, after: &Records| {
        let diff = Diff::between(&world.manifest(&scope, before), &world.manifest(&scope, after));
        let spill = Spill { dir: &dir, run_bytes: 4096 };
        let counts = diff.count(&scope.rtype, &|name| world.read(&scope, name), spill).unwrap();
        (counts, world.chunks_read.take())
    };
    let (before, mut after) = (vms(1000, 1), vms(1000, 1));
    assert_eq!(count(&Vec::new(), &after), (Counts { added: 1000, ..Counts::default() }, 0));
    after[500].1 = json!({"size": 2, "site": "oslo"});
    assert_eq!(count(&before, &after), (Counts { changed: 1, ..Counts::default() }, 2));
    after.iter_mut().for_each(|(_, grains)| grains.sort_all_objects());
    after[7].0 = "new".into();
    Rng::with_seed(1).shuffle(&mut after);
    assert_eq!(count(&before, &after).0, Counts { added: 1, changed: 1, removed: 1 });
}

#[test]
fn the_minion_that_uses_most_gives_way_and_the_past_says_how_far_it_reaches() {
    let (mut world, [quiet, noisy]) = (World::new(1), ["quiet", "noisy"].map(scope));
    let mut old = world.reader(0);
    (0..3).for_each(|size| world.register(0, &quiet, vms(1, size)));
    (0..20).for_each(|size| world.register(0, &noisy, vms(1, size)));
    world.trim(0, Retention { bytes: 27_000, ..FOREVER });
    let log = &world.logs[0];
    assert_eq!([&quiet, &noisy].map(|scope| log.versions(scope).count()), [3, 5]);
    assert_eq!(world.follow(0, &mut old, usize::MAX), Err(Failure::Gap));

    let base = log.versions(&noisy).next().unwrap();
    assert_eq!(log.at(1025, &|_| true), Err(TooEarly { earliest: base.time }));
    assert_eq!(log.at(1025, &|it| *it == quiet), Ok(vec![log.versions(&quiet).nth(1).unwrap()]));
    let mut cursor = log.cursor_at_oldest(world.now);
    let steps = Vec::from_iter(std::iter::from_fn(|| log.next_step(&mut cursor, &|_| true)));
    assert!(steps.len() == 3 + 4 && steps.iter().all(|step| !step.is_gap));
}

#[test]
fn a_cursor_that_is_cut_or_from_another_history_is_refused() {
    let (mut world, mut other) = (World::new(1), World::new(1));
    world.register(0, &scope("a"), vms(2, 1));
    let mut reader = world.reader(0);
    world.follow(0, &mut reader, usize::MAX).unwrap();
    assert!((0..reader.cursor.len()).all(|end| reader.cursor[..end].parse::<Cursor>().is_err()));
    other.now = 5000;
    other.register(0, &scope("a"), vms(2, 2));
    assert_eq!(other.follow(0, &mut reader, 1), Err(Failure::Cursor(CursorError::Unknown)));
}
