//! The synthetic inventory of the benchmark and the demo: about 160 bytes of JSON Lines per
//! resource, identical in every run.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

const ENVS: [&str; 3] = ["prod", "stage", "dev"];
const TAGS: [&str; 6] = ["ssd", "gpu", "backup", "public", "spot", "legacy"];

/// The format and order of the ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ids {
    Sequential,
    Shuffled,
    Uuid,
}

/// `Display` writes it as one JSON object.
#[derive(Debug, Clone)]
pub struct Resource {
    pub id: String,
    pub env: &'static str,
    pub rack: String,
    pub serial: String,
    role: u8,
    tag: &'static str,
    site: u8,
}

pub fn resources(count: u32, ids: Ids) -> impl Iterator<Item = Resource> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut numbers = Vec::from_iter(0..count);
    if ids == Ids::Shuffled {
        rng.shuffle(&mut numbers);
    }
    numbers.into_iter().map(move |number| Resource {
        id: if ids == Ids::Uuid { uuid(&mut rng) } else { format!("vm-{number:07}") },
        env: ENVS[rng.usize(..ENVS.len())],
        rack: format!("r{:03}", rng.u16(..1000)),
        serial: format!("{:012X}", scramble(number)),
        role: rng.u8(..20),
        tag: TAGS[rng.usize(..TAGS.len())],
        site: rng.u8(..100),
    })
}

/// Writes JSON Lines, and syncs the file so that the write does not slow the next measurement.
pub fn write(path: &Path, mut resources: impl Iterator<Item = Resource>) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    resources.try_for_each(|resource| writeln!(file, "{resource}"))?;
    file.into_inner()?.sync_all()
}

impl Resource {
    pub fn role(&self) -> String {
        format!("role-{:02}", self.role)
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, env, rack, serial, role, tag, site } = self;
        write!(f, r#"{{"id":"{id}","env":"{env}","role":"role-{role:02}","rack":"{rack}","#)?;
        write!(f, r#""serial":"{serial}","tags":["linux","{tag}"],"#)?;
        write!(f, r#""dns":{{"nameservers":["10.{site}.0.2","10.{site}.0.3"]}}}}"#)
    }
}

fn uuid(rng: &mut fastrand::Rng) -> String {
    let hex = format!("{:032x}", rng.u128(..));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// Each step is a bijection on 48 bits, so serials are unique.
fn scramble(number: u32) -> u64 {
    (0..3).fold(u64::from(number) + 1, |bits, _| {
        let bits = bits.wrapping_mul(0x9e37_79b9_7f4b) & ((1 << 48) - 1);
        bits ^ (bits >> 24)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde_json::Value;

    use super::*;

    #[test]
    fn the_inventory_has_the_shape_that_the_targets_were_set_for() {
        let lines = Vec::from_iter(resources(20_000, Ids::Shuffled).map(|one| one.to_string()));
        let records: Vec<Value> = lines.iter().map(|line| line.parse().unwrap()).collect();
        let values = |grain| HashSet::<_>::from_iter(records.iter().map(|one| &one[grain])).len();
        let counts = ["id", "env", "role", "rack", "serial"].map(values);
        assert_eq!(counts, [20_000, 3, 20, 1000, 20_000]);
        assert!((155..165).contains(&(lines.join("\n").len() / lines.len())));
    }
}
