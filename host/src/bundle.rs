//! The embedded kernels, which the data crates hold in the format of [`fmha_params::bundle`].

use std::io::{self, Read};

use fmha_params::bundle;
use lzma_rust2::LzipReader;

use crate::{Arch, Error, Result};

/// A kernel that this build has.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Record {
    pub arch: Arch,
    pub name: &'static str,
}

impl Record {
    pub fn cubin(&self) -> Result<Vec<u8>> {
        self.extract(cubins(self.arch))
    }

    pub fn ptx(&self) -> Result<String> {
        let bundle = match self.arch {
            Arch::Sm80 => fmha_bundle_sm80::PTX,
            #[cfg(feature = "sim")]
            Arch::Sm90 => fmha_bundle_sim::SM90_PTX,
            #[cfg(feature = "sim")]
            Arch::Sm100 => fmha_bundle_sim::SM100_PTX,
            #[cfg(not(feature = "sim"))]
            arch => return Err(Error::Unsupported { arch, reason: "its PTX comes with the `sim` feature".into() }),
        };
        let stored = String::from_utf8(self.extract(bundle)?).map_err(|error| damaged(self.arch, error))?;
        let mut ptx = String::new();
        bundle::Registers::Absolute.renumber(&stored, &mut ptx).map_err(|error| damaged(self.arch, error))?;
        Ok(ptx)
    }

    fn extract(&self, bundle: &[u8]) -> Result<Vec<u8>> {
        let missing = || damaged(self.arch, format_args!("there is no code for `{}`", self.name));
        let locate =
            |record: bundle::Record<'_>| bundle::fields(record.names).position(|it| it == self.name.as_bytes());
        let found = bundle::records(bundle).find_map(|record| Some((record.frame, locate(record)?)));
        let (frame, index) = found.ok_or_else(missing)?;
        nth_field(LzipReader::new(frame), index).map_err(|error| damaged(self.arch, error))
    }
}

/// Unpacks no more of `frame` than it must.
fn nth_field(mut frame: impl Read, index: usize) -> io::Result<Vec<u8>> {
    let mut field = Vec::new();
    for _ in 0..=index {
        let mut length = [0; 4];
        frame.read_exact(&mut length)?;
        field.resize(u32::from_le_bytes(length) as usize, 0);
        frame.read_exact(&mut field)?;
    }
    Ok(field)
}

impl Arch {
    /// The names of the kernels that this build ships for the family.
    pub fn kernel_names(self) -> Result<Vec<&'static str>> {
        let names = bundle::records(cubins(self)).flat_map(|record| bundle::fields(record.names));
        names.map(|name| str::from_utf8(name).map_err(|error| damaged(self, error))).collect()
    }
}

pub(crate) fn find(arch: Arch, name: &str) -> Result<Record> {
    let record = arch.kernel_names()?.into_iter().find(|&known| known == name).map(|name| Record { arch, name });
    record.ok_or_else(|| Error::Unsupported { arch, reason: format!("this build has no kernel `{name}`") })
}

fn cubins(arch: Arch) -> &'static [u8] {
    match arch {
        Arch::Sm80 => fmha_bundle_sm80::CUBINS,
        Arch::Sm90 => fmha_bundle_sm90::CUBINS,
        Arch::Sm100 => fmha_bundle_sm100::CUBINS,
    }
}

fn damaged(arch: Arch, reason: impl ToString) -> Error {
    Error::Bundle { arch, reason: reason.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Kernels share frames, and nothing but a GPU would notice that one had the other's cubin.
    #[test]
    fn each_kernel_has_its_own_code() {
        for &arch in Arch::ALL {
            let names = arch.kernel_names().unwrap();
            assert!(names.len() > 20);
            for name in names {
                let record = find(arch, name).unwrap();
                let (cubin, section) = (record.cubin().unwrap(), format!(".text.{name}\0"));
                assert!(
                    cubin.starts_with(b"\x7fELF") && cubin.windows(section.len()).any(|it| it == section.as_bytes())
                );
                let has_ptx = record.ptx().is_ok_and(|ptx| ptx.contains(&format!(".entry {name}(")));
                assert_eq!(has_ptx, arch == Arch::Sm80 || cfg!(feature = "sim"), "{name}");
            }
        }
    }
}
