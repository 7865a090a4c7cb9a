//! `file.*`: operations on local files.

/// Declares a table of `file.*` functions. Each has its help text, its arguments in Salt's order,
/// and a body that evaluates to its return value. `with NAME` binds the `BlockingContext` for the
/// body.
macro_rules! functions {
    ($(
        $(#[doc = $help:literal])+
        fn $name:ident($($(#[$rule:meta])* $argument:ident: $kind:ty),* $(,)?)
        $(with $work:ident)? $body:block
    )*) => {
        &[$({
            #[derive(serde::Deserialize)]
            struct Arguments {
                $($(#[$rule])* $argument: $kind),*
            }

            impl crate::modules::BlockingFunction for Arguments {
                const NAME: &str = concat!("file.", stringify!($name));
                const HELP: &str = concat!($($help),+).trim_ascii_start();

                fn run(self, _work: &crate::modules::BlockingContext) -> anyhow::Result<crate::modules::Return> {
                    let Self { $($argument),* } = self;
                    $(let $work = _work;)?
                    Ok(crate::modules::Return::ok($body))
                }
            }

            HostFunction::of::<crate::modules::Blocking<Arguments>>()
        }),*]
    };
}

pub(super) mod changes;
pub(super) mod edits;
pub(super) mod queries;
