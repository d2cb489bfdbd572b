<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node>
  <interface name="org.buildgovernor.Governor1">
    <property name="Capacity" type="a{st}" access="read"/>
    <property name="Remaining" type="a{st}" access="read"/>
    <property name="Features" type="as" access="read"/>
    <property name="Waiting" type="u" access="read"/>
    <property name="Load" type="d" access="read"/>
    <property name="Overloaded" type="b" access="read"/>
    <property name="Accepting" type="b" access="read"/>
    <property name="Drained" type="b" access="read"/>
    <property name="Paused" type="b" access="read"/>
    <property name="Offer" type="as" access="read"/>
    <property name="Groups" type="as" access="read"/>
    <property name="Running" type="u" access="read"/>
    <property name="OverloadThreshold" type="d" access="read"/>
    <property name="FreeDisk" type="t" access="read"/>
    <property name="MinimumFreeDisk" type="t" access="read"/>
    <property name="Pressure" type="a{sd}" access="read"/>
    <property name="Speed" type="d" access="read"/>
    <property name="Reason" type="s" access="read"/>
    <property name="StoppedDaemons" type="as" access="read"/>
    <method name="Fits">
      <arg name="needs" type="as" direction="in"/>
      <arg name="verdict" type="s" direction="out"/>
      <arg name="reason" type="s" direction="out"/>
    </method>
    <method name="FitsDerivation">
      <arg name="name" type="s" direction="in"/>
      <arg name="features" type="as" direction="in"/>
      <arg name="verdict" type="s" direction="out"/>
      <arg name="reason" type="s" direction="out"/>
    </method>
    <method name="Acquire">
      <arg name="needs" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="grant" type="o" direction="out"/>
      <arg name="lease" type="h" direction="out"/>
    </method>
    <method name="Reserve">
      <arg name="needs" type="as" direction="in"/>
      <arg name="lifetime_ms" type="u" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="token" type="s" direction="out"/>
    </method>
    <method name="Renew">
      <arg name="token" type="s" direction="in"/>
      <arg name="lifetime_ms" type="u" direction="in"/>
      <arg name="held" type="b" direction="out"/>
    </method>
    <method name="Follow">
      <arg name="grant" type="o" direction="in"/>
    </method>
    <method name="Status">
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Why">
      <arg name="name" type="s" direction="in"/>
      <arg name="builds" type="a(tssas)" direction="out"/>
    </method>
    <method name="History">
      <arg name="before" type="t" direction="in"/>
      <arg name="count" type="u" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="ExportHistory">
      <arg name="after" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="ImportHistory">
      <arg name="json" type="s" direction="in"/>
      <arg name="added" type="u" direction="out"/>
    </method>
    <method name="Rules">
      <arg name="rules" type="a(sas)" direction="out"/>
    </method>
    <method name="NixFeatures">
      <arg name="features" type="as" direction="out"/>
    </method>
    <method name="NextTry">
      <arg name="grant" type="o" direction="in"/>
      <arg name="mem" type="t" direction="out"/>
    </method>
    <method name="SetOffer">
      <arg name="amounts" type="as" direction="in"/>
      <arg name="lifetime_ms" type="t" direction="in"/>
    </method>
    <method name="PauseAll">
      <arg name="paused" type="b" direction="in"/>
    </method>
    <method name="Drain">
      <arg name="drained" type="b" direction="in"/>
    </method>
    <method name="DrainUnit">
      <arg name="unit" type="s" direction="in"/>
      <arg name="drained" type="b" direction="in"/>
    </method>
  </interface>
</node>
