import "./styles/tokens.css";
import "./styles/base.css";
import { render } from "preact";
import { App } from "./App";

render(<App />, document.body.appendChild(document.createElement("div")));
