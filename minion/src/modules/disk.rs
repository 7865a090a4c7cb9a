//! `disk.*`: how full the file systems are.

use anyhow::{Result, ensure};
use brine_runtime::arguments::{Keywords, Rest};
use brine_system::command::output_of;
use brine_wire::value::{Map, Value};

use crate::exec::functions;

/// The flags of `df` that take no value and add no column.
const FLAGS: &str = "ahHiklPv";

const BLOCKS: [&str; 4] = ["1K-blocks", "used", "available", "capacity"];
const INODES: [&str; 4] = ["inodes", "used", "free", "use"];

functions! {
    /// Returns the `df` figures for each mount point. `args` are its flags, such as `i` for inodes
    /// or `l` for local file systems.
    async "disk.usage"(_, args: Rest, kwargs: Keywords) {
        usage(&joined(args, kwargs)?).await
    }

    /// Like disk.usage, for inodes.
    async "disk.inodeusage"(_, args: Rest, kwargs: Keywords) {
        usage(&format!("i{}", joined(args, kwargs)?)).await
    }

    /// Returns how full each mount point is, or only the one in `args`.
    async "disk.percent"(_, args: Rest, kwargs: Keywords) {
        let point = joined(args, kwargs)?;
        let mounts = usage("").await?.into_iter();
        let mut all = Map::from_iter(mounts.map(|(point, it)| (point, it["capacity"].clone())));
        Ok(match point.as_str() {
            "" => Value::from(all),
            point => all.remove(point).unwrap_or_else(|| Map::new().into()),
        })
    }
}

/// Salt names the one argument `args`, but a field of that name takes all positional arguments.
fn joined(Rest(mut given): Rest, Keywords(named): Keywords) -> Result<String> {
    for (name, argument) in named {
        ensure!(name == "args", "unknown argument `{name}`; did you mean `args`?");
        given.push(argument);
    }
    Ok(given.iter().filter(|it| !it.value.is_null()).map(brine_sls::data::text).collect())
}

async fn usage(flags: &str) -> Result<Map> {
    let flags = flags.replace('-', "");
    ensure!(flags.chars().all(|flag| FLAGS.contains(flag)), "the flags must be among {FLAGS}");
    // Run `df` as a child process, which can be killed if it hangs on a dead network mount.
    let table = output_of(format!("df -Pk{flags}")).await?;
    let columns = if flags.contains('i') { INODES } else { BLOCKS };
    Ok(table.lines().skip(1).filter_map(|line| parse_mount(line, columns)).collect())
}

/// Parses one line of `df`. The device and mount point may contain spaces, so this searches for the
/// four numeric columns.
fn parse_mount(line: &str, columns: [&str; 4]) -> Option<(String, Value)> {
    let (row, point) = line.match_indices(" /").find_map(|(offset, _)| {
        let row = Vec::from_iter(line[..offset].split_whitespace());
        let is_number = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        let (_, numbers) = row.split_last_chunk::<4>()?;
        numbers.iter().all(is_number).then(|| (row.clone(), &line[offset + 1..]))
    })?;
    let (device, numbers) = row.split_last_chunk::<4>()?;
    let device = device.join(" ");
    let fields = [("filesystem", &*device)].into_iter().chain(columns.into_iter().zip(*numbers));
    Some((point.to_owned(), fields.collect()))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn a_device_and_a_mount_point_may_hold_spaces() {
        let expected = json!({
            "filesystem": "//nas/a b", "1K-blocks": "100", "used": "1", "available": "99",
            "capacity": "1%",
        });
        let line = "//nas/a b   100  1   99   1% /mnt/my  disk /2";
        assert_eq!(parse_mount(line, BLOCKS), Some(("/mnt/my  disk /2".into(), expected)));
        assert_eq!(parse_mount("proc 0 0 0 - /proc", INODES).unwrap().1["use"], "-");
    }
}
