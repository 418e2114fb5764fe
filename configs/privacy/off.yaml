mode: "off"
