// Builds the bundle that ships in the wheel or, with --check, fails unless it is up to date.
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const OUT = "../src/perdure/server/studio/bundle";

const { outputFiles } = await build({
  entryPoints: ["src/main.tsx", "src/styles/index.css"].map((path) => ({
    in: path,
    out: "studio",
  })),
  outdir: OUT,
  bundle: true,
  minify: true,
  format: "esm",
  target: ["chrome123", "firefox128", "safari17.5"],
  legalComments: "none",
  write: false,
  preserveSymlinks: true,
});

const files = new Map(outputFiles.map((file) => [basename(file.path), file.text]));
for (const name of ["index.html", "icon.svg"]) files.set(name, read(`src/${name}`));
files.set("licenses.txt", licenses());

if (process.argv.includes("--check")) {
  const names = new Set([...files.keys(), ...readdirSync(OUT)]);
  const stale = [...names].filter((name) => read(`${OUT}/${name}`) !== files.get(name));
  if (stale.length) {
    console.error(`Studio's bundle does not match its source: ${stale}. Run \`make studio\`.`);
    process.exit(1);
  }
} else {
  rmSync(OUT, { recursive: true, force: true });
  mkdirSync(OUT);
  for (const [name, text] of files) writeFileSync(`${OUT}/${name}`, text);
}

function read(path) {
  return existsSync(path) ? readFileSync(path, "utf8") : null;
}

function licenses() {
  return Object.entries(JSON.parse(read("package-lock.json")).packages)
    .filter(([path, { dev }]) => path && !dev)
    .map(([path, { version }]) => {
      const file = readdirSync(path).find((name) => name.startsWith("LICENSE"));
      const text = read(`${path}/${file}`).trim();
      return `${path.replace("node_modules/", "")} ${version}\n\n${text}\n`;
    })
    .join("\n\n");
}
