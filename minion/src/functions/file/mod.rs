//! `file.*`: this host's files.

/// A table of functions of the `file` family. Each is written as its help, its arguments in Salt's
/// order, and code that gives its answer. `with work` gives that code the job's `Work`.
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

            impl crate::functions::Task for Arguments {
                const NAME: &str = concat!("file.", stringify!($name));
                const HELP: &str = concat!($($help),+).trim_ascii_start();

                fn run(self, _work: &crate::functions::Work) -> anyhow::Result<crate::functions::Return> {
                    let Self { $($argument),* } = self;
                    $(let $work = _work;)?
                    Ok(crate::functions::Return::ok($body))
                }
            }

            HostFunction::of::<crate::functions::Blocking<Arguments>>()
        }),*]
    };
}

pub(super) mod changes;
pub(super) mod edits;
pub(super) mod queries;
