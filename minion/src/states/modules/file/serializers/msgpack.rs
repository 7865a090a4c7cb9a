//! Writes MessagePack. Unlike in Brine's own messages, a key that is a number stays one.

use anyhow::{Result, bail};
use brine_runtime::yaml::binary;
use brine_wire::value::Value;
use rmp::encode;

pub(super) fn write(value: &Value) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    append(&mut bytes, value).map(|()| bytes)
}

fn append(to: &mut Vec<u8>, value: &Value) -> Result<()> {
    match value {
        Value::Null => encode::write_nil(to)?,
        Value::Bool(flag) => encode::write_bool(to, *flag)?,
        Value::Number(number) => match (number.as_u64(), number.as_i64()) {
            _ if number.is_f64() => encode::write_f64(to, number.as_f64())?,
            (Some(unsigned), _) => _ = encode::write_uint(to, unsigned)?,
            (_, Some(signed)) => _ = encode::write_sint(to, signed)?,
            _ => bail!("MessagePack has no numbers of more than 64 bits"),
        },
        Value::String(text) => match binary::bytes_of(text) {
            Some(bytes) => encode::write_bin(to, &bytes)?,
            None => encode::write_str(to, text)?,
        },
        Value::Array(members) => {
            encode::write_array_len(to, members.len().try_into()?)?;
            members.iter().try_for_each(|member| append(to, member))?;
        }
        Value::Object(entries) => {
            encode::write_map_len(to, entries.len().try_into()?)?;
            for (key, value) in entries {
                append(to, &key.to_value()).and_then(|()| append(to, value))?;
            }
        }
    }
    Ok(())
}
