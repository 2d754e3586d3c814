//! The bundles in the data crates under bundles/, in the format of [`fmha_params::bundle`].

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use fmha_params::arch::Arch;
use fmha_params::bundle::{self, Record, Registers};
use fmha_params::table;
use lzma_rust2::{LzipOptions, LzipReader, LzipWriter};
use rayon::prelude::*;

use crate::shell::{self, root};

/// The code of kernels, by their names.
pub type Images = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Cubin,
    Ptx,
}

/// Whether only the simulator runs this form. The driver compiles the sm_80 PTX for GPUs that have no cubins.
fn is_for_simulator(arch: Arch, form: Form) -> bool {
    form == Form::Ptx && arch != Arch::Sm80
}

/// What an architecture's crate may hold. The shares keep the library under the limit of `cargo xtask package`, so no
/// architecture takes another's room.
fn share(arch: Arch) -> usize {
    match arch {
        Arch::Sm80 => 1_100_000,
        Arch::Sm90 => 1_370_000,
        Arch::Sm100 => 1_240_000,
    }
}

/// What each architecture may have in the simulator's crate, which must stay small enough to publish.
const SIMULATOR_SHARE: usize = 3_000_000;

/// The most kernels in a frame. They take some 15 ms to unpack.
const FRAME_KERNELS: usize = 14;

fn path(arch: Arch, form: Form) -> PathBuf {
    let folder = if is_for_simulator(arch, form) { "sim" } else { arch.name() };
    root().join(format!("bundles/{folder}/{}.{}.bundle", arch.name(), if form == Form::Ptx { "ptx" } else { "cubin" }))
}

/// The kernels of a bundle as it is on disk.
pub fn read(arch: Arch, form: Form) -> Result<Images> {
    let images = unpack(&fs::read(path(arch, form))?)?;
    if form == Form::Ptx { renumbered(&images, Registers::Absolute) } else { Ok(images) }
}

fn renumbered(ptx: &Images, registers: Registers) -> Result<Images> {
    let renumber = |(name, text): (&String, &Vec<u8>)| {
        let mut result = String::new();
        registers.renumber(str::from_utf8(text)?, &mut result)?;
        Ok((name.clone(), result.into()))
    };
    ptx.par_iter().map(renumber).collect()
}

/// Puts the fresh kernels into the bundles or, with `check`, demands that they are there.
pub fn update(cubins: &Images, ptx: &Images, check: bool) -> Result<()> {
    let stored = renumbered(ptx, Registers::Relative)?;
    ensure!(
        renumbered(&stored, Registers::Absolute)? == *ptx,
        "some PTX would not come out of its bundle as it went in"
    );
    let mut sizes = Vec::new();
    for arch in Arch::ALL {
        let (mut shipped, mut simulated) = (0, 0);
        for (form, fresh) in [(Form::Cubin, cubins), (Form::Ptx, &stored)] {
            let path = path(arch, form);
            let old = fs::read(&path).unwrap_or_default();
            let new = pack(arch, form, fresh, &old)?;
            *(if is_for_simulator(arch, form) { &mut simulated } else { &mut shipped }) += new.len();
            if check {
                ensure!(new == old, "{} is stale: run `cargo xtask build` and commit it", path.display());
            } else {
                shell::write(&path, &new)?;
            }
        }
        sizes.push((arch.name(), "GPUs", shipped, share(arch)));
        sizes.extend((simulated > 0).then_some((arch.name(), "the simulator", simulated, SIMULATOR_SHARE)));
    }
    for (arch, user, bytes, most) in sizes {
        let size = format!("{arch} takes {bytes} of {most} bytes for {user}");
        ensure!(bytes <= most, size);
        eprintln!("{size}");
    }
    Ok(())
}

fn unpack(bytes: &[u8]) -> Result<Images> {
    let mut images = Images::new();
    for record in bundle::records(bytes) {
        let mut code = Vec::new();
        LzipReader::new(record.frame).read_to_end(&mut code)?;
        for (name, image) in bundle::fields(record.names).zip(bundle::fields(&code)) {
            images.insert(str::from_utf8(name)?.into(), image.into());
        }
    }
    Ok(images)
}

/// The bundle of the table's kernels. Those that are not `fresh` come from the `old` one, if it has them.
fn pack(arch: Arch, form: Form, fresh: &Images, old: &[u8]) -> Result<Vec<u8>> {
    let kept = unpack(old)?;
    let find = |name: &String| fresh.get_key_value(name).or_else(|| kept.get_key_value(name));
    let record = |variants: &Vec<table::Variant>| {
        let (names, images): (Vec<_>, Vec<_>) = variants.iter().filter_map(|it| find(&it.to_string())).unzip();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let is_unchanged = names.iter().zip(&images).all(|(&name, &image)| kept.get(name) == Some(image));
        let names: Vec<u8> = names.iter().flat_map(|name| bundle::field(name.as_bytes())).collect();
        // To compress it again would give the same bytes, slowly.
        if let Some(record) = bundle::records(old).find(|record| is_unchanged && record.names == names) {
            return Ok(record.bytes().collect());
        }
        let code: Vec<u8> = images.iter().flat_map(|image| bundle::field(image)).collect();
        Ok(Record { names: &names, frame: &compress(&code)? }.bytes().collect())
    };
    let records: Result<Vec<Vec<u8>>> = frames(arch, form).par_iter().map(record).collect();
    Ok(records?.concat())
}

/// The kernels that are compressed together. Those of a family share much code, but to load one is to unpack all before
/// it, which the simulator's tests would do too often.
fn frames(arch: Arch, form: Form) -> Vec<Vec<table::Variant>> {
    let most = if is_for_simulator(arch, form) { 2 } else { FRAME_KERNELS };
    let mut variants: Vec<_> = table::variants(arch).collect();
    variants.sort_by_key(|variant| variant.family.name());
    let families = variants.chunk_by(|a, b| a.family.name() == b.family.name());
    families.flat_map(|family| family.chunks(most)).map(Vec::from).collect()
}

/// LZMA leaves a fifth less of machine code than zstd does.
fn compress(code: &[u8]) -> Result<Vec<u8>> {
    let mut options = LzipOptions::with_preset(6);
    // The reader allocates a whole dictionary. This one reaches back over several kernels.
    options.lzma_options.dict_size = 1 << 21;
    let mut writer = LzipWriter::new(Vec::new(), options);
    writer.write_all(code)?;
    Ok(writer.finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn images(count: usize, version: &str) -> Images {
        table::variants(Arch::Sm90).take(count).map(|it| (it.to_string(), format!("{it} {version}").into())).collect()
    }

    #[test]
    fn registers_are_stored_relative_to_the_last_result() {
        let ptx = |text: &str| Images::from([("kernel".to_string(), text.into())]);
        let absolute = ptx("mov.u32 %r7, %tid.x;\nld.b32 %r8, [%rd3+-4];\nadd.s32 %r9, %r7, %r8;\n");
        let relative = ptx("mov.u32 %r7, %tid.x;\nld.b32 %r1, [%rd3+-4];\nadd.s32 %r1, %r-2, %r-1;\n");
        assert_eq!(renumbered(&absolute, Registers::Relative).unwrap(), relative);
        assert_eq!(renumbered(&relative, Registers::Absolute).unwrap(), absolute);
    }

    #[test]
    fn a_bundle_depends_on_its_kernels_alone() {
        let first = pack(Arch::Sm90, Form::Ptx, &images(5, "first"), &[]).unwrap();
        assert_eq!(unpack(&first).unwrap(), images(5, "first"));
        assert_eq!(bundle::records(&first).count(), 3);

        // One of two twins changes, and a kernel that is not in the table is left out.
        let (mut fresh, mut all) = (images(3, "second"), images(5, "first"));
        all.extend(fresh.clone());
        fresh.insert("gone".into(), vec![1]);
        let second = pack(Arch::Sm90, Form::Ptx, &fresh, &first).unwrap();
        assert_eq!(unpack(&second).unwrap(), all);
        assert_eq!(second, pack(Arch::Sm90, Form::Ptx, &all, &[]).unwrap());
    }
}
