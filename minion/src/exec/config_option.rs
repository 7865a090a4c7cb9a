//! The options that modules look up as `config.option` does: in the settings, grains and pillar.

use std::path::PathBuf;

use anyhow::Result;
use brine_runtime::python;
use brine_wire::value::Value;

use super::BlockingContext;

pub(crate) fn value(ctx: &BlockingContext, name: &str) -> Result<Value> {
    Ok(ctx.call_with("config.option", [name.into()], [("unmask".into(), true.into())])?.value)
}

pub(crate) fn path(ctx: &BlockingContext, name: &str) -> Result<PathBuf> {
    Ok(python::text(&value(ctx, name)?).into())
}
