import { defineConfig } from "vite";

// One script and one style sheet under fixed names, so that `report --html` can inline them.
export default defineConfig({
  base: "./",
  build: {
    outDir: "../src/traindbg/server/static",
    emptyOutDir: true,
    cssCodeSplit: false,
    modulePreload: false,
    license: { fileName: "THIRD-PARTY-LICENSES.md" },
    rolldownOptions: { output: { entryFileNames: "app.js", assetFileNames: "app[extname]" } },
  },
});
