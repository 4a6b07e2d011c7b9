// Prints the package.json of this machine's platform package, or of the main package.
"use strict";

const fs = require("node:fs");
const main = require("../node/package.json");

const [kind, folder] = process.argv.slice(2);
const { platform, arch } = process;
const { version, license } = main;

function platformManifest() {
  const description = `The stormless binary for ${platform} on ${arch}`;
  const name = `stormless-${platform}-${arch}`;
  return { name, version, description, license, os: [platform], cpu: [arch], preferUnplugged: true };
}

// It depends only on the platform packages in `folder`, since anyone could publish another name.
function mainManifest() {
  const suffix = `-${version}.tgz`;
  const tarballs = fs.readdirSync(folder).filter((file) => file.endsWith(suffix));
  const names = tarballs.map((file) => file.slice(0, -suffix.length));
  const platforms = names.filter((name) => name.startsWith("stormless-"));
  const optionalDependencies = Object.fromEntries(platforms.map((name) => [name, version]));
  return { ...main, scripts: undefined, devDependencies: undefined, optionalDependencies };
}

console.log(JSON.stringify(kind === "platform" ? platformManifest() : mainManifest(), null, 2));
