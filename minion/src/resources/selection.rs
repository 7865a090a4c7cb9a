//! Resolves a target against this minion's resources, without a master or the daemon.
//!
//! Every source is read to the end before anything runs, because a failed read gives no valid
//! inventory. The matches are spooled to a scratch file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result, bail};
use brine_matchers::{Entity, Target, Test};
use brine_runtime::config::Paths;
use brine_runtime::storage;
use brine_wire::minion::resource_states::StateCall;
use brine_wire::{Call, MinionId, Record, ResourceType};
use roaring::RoaringBitmap;

use super::readers::error::{SinkError, quoted};
use super::resource::{Resource, is_grains_call};
use super::sources::Sources;
use super::ssh::ReadPurpose;
use crate::grains::StaticGrains;

/// A batch ends at this many resources or at [`BATCH_BYTES`], whichever comes first.
const BATCH_RESOURCES: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;

/// Approximately how many ids are compared in memory at once, at 16 bytes each.
const IDS_PER_PASS: u32 = 1 << 20;

const SCRATCH_ERROR: &str = "cannot use the scratch file for the selected resources";

pub(crate) struct Selection {
    target: Target,
    spool: BufReader<File>,
    /// Each type, with the index after its last match. The minion itself is a separate type.
    types: Vec<(ResourceType, u32)>,
    /// The matches whose id also occurs in another type.
    ambiguous: RoaringBitmap,
    next: u32,
}

/// Matched resources of one type.
pub(crate) struct Batch {
    pub(crate) rtype: ResourceType,
    pub(crate) resources: Vec<Resource>,
    /// Each resource's display name, and whether the target selects it explicitly by id or with
    /// `T@`.
    pub(crate) labels: Vec<(String, bool)>,
}

impl Selection {
    /// Blocks, and needs a Tokio runtime that another thread is driving.
    pub(crate) fn resolve(
        minion: &MinionId,
        grains: &StaticGrains,
        sources: &Sources,
        paths: &Paths,
        target: Target,
        call: &Call,
    ) -> Result<Self> {
        storage::private_dir(&paths.data)?;
        let mut spool = BufWriter::new(tempfile::tempfile_in(&paths.data).context(SCRATCH_ERROR)?);
        let terms = target.terms();
        let tests_grains =
            terms.iter().any(|term| matches!(term.test, Test::Grain(_) | Test::Subnet(_)));
        let (mut types, mut count) = (Vec::new(), 0);

        let (rtype, id) = (ResourceType::minion(), minion.as_str());
        let grains = tests_grains.then(|| grains.load(minion)).transpose()?;
        if target.matches(&Entity::new(id, &rtype, minion, grains.as_ref()))? == Some(true) {
            write(&mut spool, Record { id, packed: &[] }).context(SCRATCH_ERROR)?;
            count += 1;
        }
        types.push((rtype, count));

        for (rtype, source) in sources {
            // Skip a source that cannot match, so that it can neither delay nor fail the call.
            let is_excluded = source.is_per_host() && target.asks_for_type(rtype) == Some(false);
            if is_excluded || target.matches_type(rtype) == Some(false) {
                continue;
            }
            if let Some(ssh) = source.ssh() {
                let needs_grains =
                    tests_grains || is_grains_call(call) || StateCall::of(call).is_some();
                ssh.set_purpose(if needs_grains {
                    ReadPurpose::CallWithGrains
                } else {
                    ReadPurpose::Call
                });
            }
            let mut select = |record: Record<'_>| {
                let grains = tests_grains.then(|| record.grains(rtype));
                let entity = Entity::new(record.id, rtype, minion, grains.as_ref());
                if target.matches_for_job(&entity, source.is_per_host())? == Some(true) {
                    write(&mut spool, record).context(SCRATCH_ERROR)?;
                    count += 1;
                }
                Ok(())
            };
            source.read(minion, &mut |record, _| {
                record.check(&mut Vec::new()).map_err(SinkError::Record)?;
                select(record).map_err(SinkError::Other)
            })?;
            types.push((rtype.clone(), count));
        }

        let spool = spool.into_inner().map_err(io::Error::from).context(SCRATCH_ERROR)?;
        let mut selection = Self {
            target,
            spool: BufReader::new(spool),
            types,
            ambiguous: RoaringBitmap::new(),
            next: 0,
        };
        selection.find_duplicate_ids()?;
        selection.rewind()?;
        Ok(selection)
    }

    /// Reads the next batch from the scratch file. Blocks on disk I/O.
    pub(crate) fn next_batch(&mut self) -> Result<Option<Batch>> {
        let Some((rtype, end)) = self.type_of(self.next).cloned() else { return Ok(None) };
        let (mut resources, mut labels, mut bytes) = (Vec::new(), Vec::new(), 0);
        while self.next < end && resources.len() < BATCH_RESOURCES && bytes < BATCH_BYTES {
            let is_qualified = self.ambiguous.contains(self.next) && !rtype.is_minion();
            let (id, packed) = self.read()?;
            let label = if is_qualified { format!("{rtype}:{id}") } else { id.clone() };
            labels.push((label, self.target.names(&id, &rtype)));
            bytes += packed.len();
            resources.push(Resource { index: resources.len() as u32, id, packed });
        }
        Ok(Some(Batch { rtype, resources, labels }))
    }

    /// Finds repeated ids, with one pass over the file for each partition of their hashes. A repeat
    /// within one type is an error.
    fn find_duplicate_ids(&mut self) -> Result<()> {
        let count = self.types.last().map_or(0, |(_, end)| *end);
        let passes = count.div_ceil(IDS_PER_PASS);
        for pass in 0..passes {
            self.rewind()?;
            // Each key is a 96-bit hash of the id, followed by the match's index.
            let mut keys = Vec::new();
            for number in 0..count {
                let hash = blake3::hash(self.read()?.0.as_bytes());
                let hash = u128::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32"));
                if hash as u32 % passes == pass {
                    keys.push(hash >> 32 << 32 | u128::from(number));
                }
            }
            keys.sort_unstable();
            for pair in keys.windows(2).filter(|pair| pair[0] >> 32 == pair[1] >> 32) {
                let [first, second] = [pair[0] as u32, pair[1] as u32];
                if self.type_of(first) == self.type_of(second) {
                    return self.duplicate_error(first);
                }
                self.ambiguous.extend([first, second]);
            }
        }
        Ok(())
    }

    fn duplicate_error(&mut self, number: u32) -> Result<()> {
        self.rewind()?;
        (0..number).try_for_each(|_| self.read().map(drop))?;
        let (id, _) = self.read()?;
        let (rtype, _) = self.type_of(number).expect("it was counted");
        bail!("the source of {rtype} gives the id {} twice", quoted(&id))
    }

    fn type_of(&self, number: u32) -> Option<&(ResourceType, u32)> {
        self.types.iter().find(|(_, end)| number < *end)
    }

    fn rewind(&mut self) -> Result<()> {
        self.next = 0;
        self.spool.rewind().context(SCRATCH_ERROR)
    }

    fn read(&mut self) -> Result<(String, Vec<u8>)> {
        let mut field = || {
            let mut length = [0; 4];
            self.spool.read_exact(&mut length)?;
            let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
            self.spool.read_exact(&mut bytes).map(|()| bytes)
        };
        let (id, packed) = (field().context(SCRATCH_ERROR)?, field().context(SCRATCH_ERROR)?);
        self.next += 1;
        Ok((String::from_utf8(id).context(SCRATCH_ERROR)?, packed))
    }
}

fn write(spool: &mut impl Write, record: Record<'_>) -> io::Result<()> {
    [record.id.as_bytes(), record.packed].into_iter().try_for_each(|field| {
        spool.write_all(&(field.len() as u32).to_le_bytes())?;
        spool.write_all(field)
    })
}
