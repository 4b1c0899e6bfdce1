// The npm loader: npm.js --package=NAME [--registry=URL]
const { execFileSync } = require("child_process");
const fs = require("fs");

// The tracer measures while this call waits. There is no such file.
function endStage(name) {
  try {
    fs.openSync(`/loader/stage/${name}`);
  } catch {}
}

async function main([given, ...registry]) {
  const project = "/tmp/project";
  fs.mkdirSync(project);
  fs.writeFileSync(`${project}/package.json`, "{}");
  const flags = ["--no-audit", "--no-fund", "--no-update-notifier", "--install-links", ...registry];
  execFileSync("npm", ["install", ...flags, "--", given.slice("--package=".length)], {
    cwd: project,
    stdio: "inherit",
  });
  endStage("after_installation");

  // An import takes both kinds of module, and finds them from the file that makes it.
  fs.writeFileSync(`${project}/load.js`, "module.exports = (name) => import(name);");
  const { dependencies } = require(`${project}/package.json`);
  await Promise.all(Object.keys(dependencies).map(require(`${project}/load.js`)));
  endStage("after_require");
}

main(process.argv.slice(2));
