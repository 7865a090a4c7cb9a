//! `builtin: users`: the local accounts. Those of a directory such as LDAP are left out, since every
//! host would list them all, and would silently lose them in an outage.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_wire::value::json;

use super::Records;
use crate::resources::readers::file::Fingerprint;

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";

pub(super) fn fingerprint() -> Fingerprint {
    Fingerprint::of(Path::new(PASSWD)).and(&Fingerprint::of(Path::new(GROUP)))
}

/// As in the C library, an invalid line is skipped, and the first line with a name or a gid counts.
pub(super) fn list() -> Result<Records> {
    let (users, groups) = (read(PASSWD)?, read(GROUP)?);
    let (mut names, mut memberships) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for fields in entries(&groups) {
        let [name, _, gid, ref members @ ..] = fields[..] else { continue };
        let Ok(gid) = gid.parse::<u32>() else { continue };
        names.entry(gid).or_insert(name);
        for member in members.iter().flat_map(|all| all.split(',')) {
            memberships.entry(member.trim()).or_default().insert(name);
        }
    }
    let mut records = Records::new();
    for fields in entries(&users) {
        // The second field may be a password's hash.
        let [name, _, uid, gid, ..] = fields[..] else { continue };
        let (Ok(uid), Ok(gid)) = (uid.parse::<u32>(), gid.parse::<u32>()) else { continue };
        let [comment, home, shell] = [4, 5, 6].map(|n| fields.get(n).copied().unwrap_or_default());
        let group = names.get(&gid).copied();
        let mut groups = memberships.remove(name).unwrap_or_default();
        groups.extend(group);
        records.entry(name.to_owned()).or_insert(json!({
            "name": name,
            "uid": uid,
            "gid": gid,
            "group": group,
            "groups": groups,
            "fullname": comment.split(',').next(),
            "home": home,
            "shell": shell,
        }));
    }
    ensure!(!records.is_empty(), "{PASSWD} lists no user");
    Ok(records)
}

fn read(path: &str) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The fields of each line, except comments and references to NIS.
fn entries(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = table.lines().map(str::trim_start);
    lines.filter(|it| !it.starts_with(['#', '+', '-', ':'])).map(|it| it.split(':').collect())
}
